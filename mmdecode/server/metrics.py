"""What `/metrics` shows. The names are vLLM's, after the prefix, so that its dashboards carry over."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mmdecode.core.outputs import RequestOutput

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_LABEL = "model_name"


class Metrics:
    def __init__(self, model: str) -> None:
        self.model = model
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        self.running = self._gauge("num_requests_running", "Requests in the batch.")
        self.waiting = self._gauge("num_requests_waiting", "Requests that wait for a place in the batch.")
        self.open = self._gauge("num_requests_open", "HTTP requests that hold a place in the queue or the batch.")
        self.queue_time = self._histogram("request_queue_time", "From arriving to joining the batch.")
        self._first_token = self._histogram("time_to_first_token", "From arriving to the first token.")
        self._token = self._histogram("inter_token_latency", "Per later token: the mean of each request.")
        self._latency = self._histogram("e2e_request_latency", "From arriving to the last token.")
        self._prompt = self._counter("prompt_tokens", "Of finished requests, images included.").labels(model)
        self._cached = self._counter("prefix_cache_hits", "Those of them that were in the cache.").labels(model)
        self._generated = self._counter("generation_tokens", "Tokens handed to clients.").labels(model)
        self._drafted = self._counter("spec_decode_num_draft_tokens", "Tokens guessed ahead.").labels(model)
        self._accepted = self._counter("spec_decode_num_accepted_tokens", "Those that were right.").labels(model)
        self._finished = self._counter("request_success", "Requests, by how they ended.", "finished_reason")
        self._errors = self._counter("request_errors", "Error replies, by their status.", "status")

    def observe(self, output: RequestOutput) -> None:
        self._generated.inc(len(output.new_tokens))
        if not output.finished:
            return
        stats = output.stats
        self.count_end(openai_reason(stats.finish_reason))
        if output.error is None:
            self._prompt.inc(stats.prompt_tokens)
            self._cached.inc(stats.cached_tokens)
            self._drafted.inc(output.row.drafted)
            self._accepted.inc(output.row.accepted)
            self._first_token.observe(stats.first_token_seconds)
            self._latency.observe(stats.seconds)
            if stats.new_tokens > 1:
                self._token.observe((stats.seconds - stats.first_token_seconds) / (stats.new_tokens - 1))

    def count_end(self, reason: str) -> None:
        self._finished.labels(self.model, reason).inc()

    def count_error(self, status: int) -> None:
        self._errors.labels(self.model, status).inc()

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"mmdecode:{name}", meaning, [_LABEL], registry=self.registry).labels(self.model)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"mmdecode:{name}", meaning, [_LABEL, *labels], registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        histogram = Histogram(f"mmdecode:{name}_seconds", meaning, [_LABEL], registry=self.registry, buckets=_SECONDS)
        return histogram.labels(self.model)


def openai_reason(finish_reason: str) -> str:
    return "stop" if finish_reason == "end" else finish_reason
