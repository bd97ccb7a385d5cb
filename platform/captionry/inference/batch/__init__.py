"""The inputs and outputs of batch captioning: image listings, output files and sidecar files."""
