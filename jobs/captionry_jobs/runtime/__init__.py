"""Ray plumbing: clusters, resources, workers and their events."""
