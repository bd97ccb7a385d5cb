"""On a cluster, the driver runs no generator for the gallery of report.html."""

import pickle

from captionry_jobs import run as run_module


def test_worker_computes_the_attention_maps_of_the_page(trained_runs, tmp_path, monkeypatch):
    compute_overlays = run_module.compute_attention_overlays
    worker_results = []

    def call_pickled_function(function, progress, description):
        with monkeypatch.context() as worker_patch:
            worker_patch.setattr(run_module, "compute_attention_overlays", compute_overlays)
            worker_results.append(pickle.loads(pickle.dumps(function))(progress))
        return worker_results[-1]

    monkeypatch.setattr(run_module, "compute_attention_overlays", None)  # A call on the driver raises TypeError.
    monkeypatch.setattr(run_module, "is_connected_to_cluster", lambda: True)
    monkeypatch.setattr(run_module, "call_on_worker", call_pickled_function)
    report = run_module.run(trained_runs.data, tmp_path, recipe=trained_runs.recipes["new"], store=trained_runs.store)

    (overlays,) = worker_results
    assert len(overlays) == len(report["examples"]) > 0
    assert (tmp_path / "report.html").read_text() == (trained_runs.new / "report.html").read_text()
