"""The Prometheus metrics of one gateway."""

import time
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from captionry_serve.http.schemas import CaptionResponse, RequestError

CLIENT_CLOSED_REQUEST = 499
_LATENCY_BUCKETS_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class GatewayMetrics:
    """No label value comes from a client, so the number of time series is bounded."""

    def __init__(self, gateway_id: str) -> None:
        self._gateway_id = gateway_id
        self._registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "captionry", "registry": self._registry}
        self._requests = Counter("requests", "Completed requests", ["gateway", "route", "status"], **options)
        self._latency = Histogram(
            "request_seconds", "Request latency", ["gateway", "route"], buckets=_LATENCY_BUCKETS_SECONDS, **options
        )
        self._captions = Counter("captions", "Images captioned", ["gateway", "model", "version"], **options)
        self._rejected = Counter("images_refused", "Invalid images or options", ["gateway"], **options).labels(
            gateway_id
        )
        self._in_flight = Gauge("requests_in_hand", "Requests in flight", ["gateway"], **options).labels(gateway_id)
        self._replicas = Gauge("replicas", "Running replicas", **options)

    def record_result(self, result: CaptionResponse | RequestError) -> None:
        if isinstance(result, CaptionResponse):
            self._captions.labels(self._gateway_id, result.model, result.version).inc()
        else:
            self._rejected.inc()

    def render_text(self, replica_count: int) -> bytes:
        """Return all metrics in Prometheus's text format."""
        self._replicas.set(replica_count)
        return generate_latest(self._registry)

    def instrument_app(self, app: ASGIApp) -> ASGIApp:
        """Wrap `app` to record the status and the latency of each request."""

        async def measure_request(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            start_time = time.perf_counter()
            status = CLIENT_CLOSED_REQUEST

            async def send_and_record_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                with self._in_flight.track_inprogress():
                    return await app(scope, receive, send_and_record_status)
            except Exception:
                status = 500
                raise
            finally:
                route = getattr(scope.get("route"), "path", "other")
                self._requests.labels(self._gateway_id, route, status).inc()
                self._latency.labels(self._gateway_id, route).observe(time.perf_counter() - start_time)

        return measure_request
