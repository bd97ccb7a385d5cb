"""The recipes that ship with Captionry, as YAML."""
