"""What comes before a job or a batch and after it, for the graph on its page."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from afterwork.api.job_reads import SomeJobs
from afterwork.app import App
from afterwork.model.errors import NotFound, SegmentDamaged, TierUnavailable
from afterwork.model.job import Job
from afterwork.model.status import Batch
from afterwork.web.pages.wording import batch_state

_MOST_NODES = 5


@dataclass
class Node:
    relation: str
    title: str
    path: str | None = None
    query: dict[str, Any] = field(default_factory=dict)
    state: str | None = None
    id: UUID | None = None  # a job's, to show in short


@dataclass
class Graph:
    before: list[Node]
    middle: Node
    after: list[Node]
    # The search for children, if some may lie where the page did not look.
    unsearched: dict[str, Any] | None = None

    @property
    def may_change(self) -> bool:
        return any(node.state in ("pending", "running") for node in (*self.before, self.middle, *self.after))


def graph_of_job(app: App, job: Job) -> Graph:
    before = [_read_node(app, "Parent", job.parent_id)] if job.parent_id else []
    children, search = app.jobs.children(job.id, limit=_MOST_NODES, decrypt=False), {"parent": job.id}
    after = [_read_node(app, "Its batch", job.batch_id)] if job.batch_id else []
    after += _dependents(app, job.id) + _some("Child", children, search)
    unsearched = None if children.items or children.is_whole else search
    return Graph(before + _dependencies(app, job), _job_node("This job", job), after, unsearched)


def graph_of_batch(app: App, batch: Batch) -> Graph:
    return Graph([], _batch_node("This batch", batch), _dependents(app, batch.id))


def _dependencies(app: App, job: Job) -> list[Node]:
    """First those that hold it up for good, then those that it still waits for."""
    waits = {wait.id: wait for wait in job.waiting_for}
    ids = sorted(job.depends_on, key=lambda one: (one not in waits, not (one in waits and waits[one].outcome)))
    nodes = [_read_node(app, "Waits for" if one in waits else "Comes after", one) for one in ids[:_MOST_NODES]]
    if len(ids) > _MOST_NODES:
        nodes.append(Node("More", f"{len(ids) - _MOST_NODES:,} more, in the JSON view", f"/api/jobs/{job.id}"))
    return nodes


def _dependents(app: App, target: UUID) -> list[Node]:
    return _some("Waits for it", app.jobs.dependents(target, limit=_MOST_NODES, decrypt=False), {"depends_on": target})


def _some(relation: str, jobs: SomeJobs, search: dict[str, Any]) -> list[Node]:
    nodes = [_job_node(relation, job) for job in jobs.items]
    return [*nodes, Node(relation, "Find them all", "/jobs", search)] if nodes and not jobs.is_whole else nodes


def _read_node(app: App, relation: str, node_id: UUID) -> Node:
    with suppress(NotFound):
        return _batch_node(relation, app.batches.get(node_id))
    try:
        return _job_node(relation, app.jobs.get(node_id, decrypt=False))
    except NotFound:
        return Node(relation, "No longer kept", id=node_id)
    except (SegmentDamaged, TierUnavailable):
        return Node(relation, "Cannot be read now", f"/jobs/{node_id}", id=node_id)


def _job_node(relation: str, job: Job) -> Node:
    return Node(relation, job.task, f"/jobs/{job.id}", state=job.status, id=job.id)


def _batch_node(relation: str, batch: Batch) -> Node:
    title = f"{batch.name} ({batch.completed:,} of {batch.total:,})"
    return Node(relation, title, f"/batches/{batch.id}", state=batch_state(batch))
