"""What comes before a job and after it, for the graph on its page."""

from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from afterwork.app import App
from afterwork.model.errors import JobNotFound, SegmentDamaged, TierUnavailable
from afterwork.model.job import Job

_MOST_NODES = 5


@dataclass
class Node:
    relation: str
    title: str
    path: str | None = None
    query: dict[str, Any] = field(default_factory=dict)
    state: str | None = None
    id: UUID | None = None


@dataclass
class Graph:
    before: list[Node]
    after: list[Node]
    # The search for children, if some may lie where the page did not look.
    unsearched: dict[str, Any] | None

    @property
    def may_change(self) -> bool:
        return any(node.state in ("pending", "running") for node in (*self.before, *self.after))


def graph_of(app: App, job: Job) -> Graph:
    before = [_read_node(app, "Parent", job.parent_id)] if job.parent_id else []
    children = app.jobs.children(job.id, limit=_MOST_NODES, decrypt=False)
    after, search = [_node("Child", child) for child in children.items], {"parent": job.id}
    if after and not children.is_whole:
        after.append(Node("Children", "Find them all", "/jobs", search))
    return Graph(before, after, None if after or children.is_whole else search)


def _read_node(app: App, relation: str, job_id: UUID) -> Node:
    try:
        return _node(relation, app.jobs.get(job_id, decrypt=False))
    except JobNotFound:
        return Node(relation, "No longer kept", id=job_id)
    except (SegmentDamaged, TierUnavailable):
        return Node(relation, "Cannot be read now", f"/jobs/{job_id}", id=job_id)


def _node(relation: str, job: Job) -> Node:
    return Node(relation, job.task, f"/jobs/{job.id}", state=job.status, id=job.id)
