"""The HTTP routes and the web page."""
