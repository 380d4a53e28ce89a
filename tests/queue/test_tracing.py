import asyncio

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from afterwork.model.keyring import new_key
from support import AT_ONCE, sql

tracer = trace.get_tracer("test")


@pytest.fixture(scope="module")
def exporter():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def spans(exporter):
    exporter.clear()
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


@pytest.fixture
def app(make_app, new_database):
    return make_app(new_database("sqlite"), keys=new_key("k1"))


def query():
    with tracer.start_as_current_span("query"):
        pass


async def aquery():
    await asyncio.sleep(0)
    query()


@pytest.mark.parametrize("function", [query, aquery])
@pytest.mark.parametrize("encrypt", [False, True])
def test_an_attempt_continues_the_trace_of_its_enqueue(app, spans, function, encrypt):
    task = app.task(name="work", queue="mail", encrypt=encrypt)(function)
    with tracer.start_as_current_span("request") as request:
        job = asyncio.run(task.aenqueue()) if task.is_async else task.enqueue()
    app.run_worker(drain=True)
    (attempt,), (inner,) = spans("work"), spans("query")
    assert (attempt.context.trace_id, attempt.parent.span_id) == (request.context.trace_id, request.context.span_id)
    assert inner.parent.span_id == attempt.context.span_id
    assert attempt.kind == trace.SpanKind.CONSUMER and attempt.status.is_ok
    assert dict(attempt.attributes) == {
        "messaging.system": "afterwork",
        "messaging.destination.name": "mail",
        "messaging.message.id": str(job.id),
        "afterwork.attempt": 1,
    }


def test_each_retry_is_a_span_of_the_same_trace_also_after_a_restore(app, spans):
    @app.task(name="work", max_attempts=2, backoff="0s")
    def work():
        raise KeyError("no")

    with tracer.start_as_current_span("request") as request:
        job = work.enqueue()
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    app.archive.restore(job.id)
    app.run_worker(drain=True)
    assert [span.attributes["afterwork.attempt"] for span in spans("work")] == [1, 2, 3, 4]
    assert {(span.parent.span_id, span.status.is_ok, span.attributes["error.type"]) for span in spans("work")} == {
        (request.context.span_id, False, "KeyError")
    }


def test_jobs_that_run_together_keep_their_own_traces(app, spans):
    task, parents = app.task(name="work")(aquery), {}
    for _ in range(2):
        with tracer.start_as_current_span("request") as request:
            parents |= dict.fromkeys(map(str, task.enqueue_many([{}] * 3)), request.context.span_id)
    task.enqueue()
    app.run_worker(drain=True)
    assert {span.attributes["messaging.message.id"]: span.parent.span_id for span in spans("work")} == parents
    assert sorted(span.parent.span_id for span in spans("query") if span.parent) == sorted(
        span.context.span_id for span in spans("work")
    )


def test_the_error_text_of_an_encrypted_task_stays_out_of_its_span(app, spans):
    @app.task(name="work", encrypt=True, max_attempts=1)
    def work(card: str):
        raise ValueError(f"{card} was declined")

    with tracer.start_as_current_span("request"):
        job = work.enqueue("card-secret")
    app.run_worker(drain=True)
    (attempt,) = spans("work")
    assert "card-secret" in app.jobs.get(job.id).error
    assert "card-secret" not in attempt.to_json()
    assert not attempt.status.is_ok


def test_an_async_timeout_is_an_error(app, spans):
    @app.task(name="work", timeout="0.01s", max_attempts=1)
    async def work():
        await asyncio.Event().wait()

    with tracer.start_as_current_span("request"):
        work.enqueue()
    app.run_worker(drain=True)
    assert [span.status.is_ok for span in spans("work")] == [False]


def test_the_trace_reaches_a_task_in_a_child_process(app, spans):
    @app.task(timeout="30s")
    def work():
        return str(trace.get_current_span().get_span_context().trace_id)

    with tracer.start_as_current_span("request") as request:
        job = work.enqueue()
    app.run_worker(drain=True)
    assert app.jobs.result(job.id) == str(request.context.trace_id)


def test_baggage_is_not_stored(app, spans):
    token = context.attach(baggage.set_baggage("user", "ada"))
    with tracer.start_as_current_span("request"):
        app.task(query).enqueue()
    context.detach(token)
    ((record,),) = sql(app, "SELECT record FROM afterwork_jobs")
    assert "traceparent" in str(record) and '"user' not in str(record) and "=ada" not in str(record)
