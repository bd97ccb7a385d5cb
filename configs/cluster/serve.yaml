# For `serve deploy serve.yaml`, on a cluster whose nodes have Captionry. See docs/serving.md.
# Another host needs CAPTIONRY_API_KEY on the nodes, or api_key_sha256 or no_auth among the args.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: captionry
    import_path: captionry_serve.app:from_config
    args:
      models: {lambda: s3://BUCKET/searches/lambda}
      cpus: 1
      max_replicas: 4
