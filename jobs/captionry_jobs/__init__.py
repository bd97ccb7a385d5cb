"""The Ray jobs and the command line. Each job is a function, as in `from captionry_jobs.run import run`."""
