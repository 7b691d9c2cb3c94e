"""Queues, and pausing them."""

from http import HTTPStatus

from jobkit_core.admin.queues import list_queues, set_paused
from jobkit_core.api.info import QueueInfo
from jobkit_core.dashboard.messages import Refusal, Response
from jobkit_core.dashboard.visit import Visit
from jobkit_core.model.text import queue_name

_DEEPEST = 50_000
_DEEPEST_OF_A_TENANT = 2000  # no index has both tenant and queue


def show(visit: Visit) -> Response:
    backend, deepest = visit.backend, _DEEPEST if visit.tenant is None else _DEEPEST_OF_A_TENANT
    queues = {queue.name: queue for queue in list_queues(backend, visit.tenant, deepest)}
    if visit.tenant is None:  # an empty queue can be paused too, and its row does not come and go
        workers = backend.workers.live()
        declared = {each.options.queue for each in backend.registry.job_types if each is not backend.registry.batch}
        for name in declared - queues.keys():
            queues[name] = QueueInfo(name, 0, None, False, [each.id for each in workers if each.profile.serves(name)])
    return visit.page("queues.html", queues=[queues[name] for name in sorted(queues)], deepest=deepest)


def switch(visit: Visit, *, paused: bool) -> Response:
    if visit.tenant is not None:
        raise Refusal(HTTPStatus.FORBIDDEN, "Tenants share their queues, so one tenant cannot pause or resume them.")
    name = queue_name(visit.form.first("queue"))
    visit.audit("pause_queue" if paused else "resume_queue", name)
    set_paused(visit.backend, name, paused)
    return visit.redirect(visit.url("/queues"), f"{'Paused' if paused else 'Resumed'} the queue {name}.")
