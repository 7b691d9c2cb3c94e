import asyncio
from contextlib import ExitStack, contextmanager
from unittest.mock import create_autospec

import pytest
import svcs
from flask import Flask, current_app, g
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import func, select

from jobkit_core import ConfigurationError, Filter, Handler, JobManager, JobNotFound, Recurring, current_job, signals
from jobkit_core.testing import assert_enqueued
from jobkit_flask import JobKit, current_jobs, inject
from tests.support.kits import PATIENCE, Other, Task, fail, handler_for
from tests.support.sql import User, sync_url
from tests.support.stores import on_memory


class Mailer:
    def __init__(self):
        self.sent = []


class MailHandler(Handler[Task]):
    def __init__(self, mailer: Mailer, greeting: str = "Hello"):
        self.mailer, self.greeting = mailer, greeting

    def handle(self, job, ctx):
        self.mailer.sent.append(f"{self.greeting} {job.name}")
        return job.name != "bad" or fail(job, ctx)


class AsyncMailHandler(MailHandler):
    async def handle(self, job, ctx):
        await asyncio.sleep(0)
        return current_app.name and super().handle(job, ctx)


def new_app(tmp_path, **config):
    app = Flask("shop", instance_path=str(tmp_path / "instance"))
    app.config.update({"TESTING": True, **config})
    return app


@pytest.fixture
def app(tmp_path):
    return new_app(tmp_path)


@pytest.fixture
def make_kit(app, url, closing):
    return lambda **options: closing(JobKit(app, **{"url": url, "handlers": [MailHandler], **options}))


def test_the_first_app_runs_its_job_on_a_sqlite_file_in_the_instance_folder(tmp_path, closing):
    app, mailer = new_app(tmp_path, TESTING=False), Mailer()
    kit = closing(JobKit(app, handlers=[MailHandler]))
    svcs.flask.register_factory(app, Mailer, lambda: mailer)

    @app.post("/signup/<email>")
    @inject
    def signup(email: str, jobs: JobManager) -> str:
        return jobs.enqueue(Task(email))

    @app.get("/jobs/<job_id>")
    def show(job_id):
        return current_jobs.wait(job_id, PATIENCE), 203

    client = app.test_client()
    answer = client.get(f"/jobs/{client.post('/signup/ada').text}")
    assert (answer.status_code, answer.json["state"], answer.json["args"]) == (203, "succeeded", {"name": "ada"})
    assert (mailer.sent, [each.concurrency for each in kit.jobs.workers()]) == (["Hello ada"], [5])
    assert (tmp_path / "instance" / "jobkit.db").exists()


@on_memory
@pytest.mark.parametrize(
    ("testing", "run_workers", "runs"), [(True, None, False), (False, "False", False), (True, 1, True)]
)
def test_workers_are_off_under_testing_unless_asked_for(app, make_kit, testing, run_workers, runs):
    app.config["JOBKIT_RUN_WORKERS"] = run_workers
    kit = make_kit(handlers=[handler_for(Task)])
    app.testing = testing
    job_id = kit.jobs.enqueue(Task())
    app.test_client().get("/")
    if runs:
        kit.jobs.wait(job_id, PATIENCE)
    assert kit.drain() == (not runs)


@on_memory
def test_named_workers_serve_their_own_queues(app, make_kit):
    workers = [{"name": "mail", "queues": ["mail"], "concurrency": 2}, {"name": "rest", "queues": "default"}]
    kit = make_kit(handlers=[handler_for(Task)], workers=workers, run_workers=True)
    app.test_client().get("/")
    served_by = [kit.jobs.wait(kit.jobs.enqueue(Task(), queue=queue), PATIENCE) for queue in ("mail", "default")]
    assert [each.history[1].worker.partition(":")[0] for each in served_by] == ["mail", "rest"]
    assert {each.name: each.concurrency for each in kit.jobs.workers()} == {"mail": 2, "rest": 5}


@pytest.mark.parametrize("through_worker", [False, True])
def test_a_handler_has_the_apps_config_and_its_own_db_session(app, make_kit, app_url, engine, through_worker):
    app.config.update(GREETING="Hi", SQLALCHEMY_DATABASE_URI=sync_url(app_url))
    db, teardowns = SQLAlchemy(app), []
    app.teardown_appcontext(lambda error: current_job() and teardowns.append(repr(error)))

    def run(job, ctx):
        assert "used" not in g
        g.used = True
        users = db.session.scalar(select(func.count()).select_from(User))
        db.session.add(User())  # never committed, so no other attempt may see it
        return [current_app.config["GREETING"], users] if job.name == "good" else fail(job, ctx)

    kit = make_kit(handlers=[handler_for(Task, run)])
    with app.app_context():
        db.session.add(User())
        db.session.flush()
        current_jobs.enqueue(Task("bad"), session=db.session)
        job_id = current_jobs.enqueue(Task("good"), session=db.session)
        db.session.commit()
        kit.worker(concurrency=1).run(burst=True) if through_worker else kit.drain(raise_errors=False)
        db.engine.dispose()
    assert (kit.jobs.get(job_id).result, teardowns) == (["Hi", 1], ["RuntimeError('bad broke')", "None"])


@on_memory
@pytest.mark.parametrize("handler", [MailHandler, AsyncMailHandler])
@pytest.mark.parametrize("async_factory", [False, True])
def test_a_generator_factory_commits_only_for_a_job_that_succeeds(app, make_kit, handler, async_factory):
    kit, ends = make_kit(handlers=[handler]), []

    def make_mailer():
        try:
            yield Mailer()
        except RuntimeError:
            ends.append("rolled back")
        else:
            ends.append("committed")
            if len(ends) == 3:
                raise ConnectionError("The commit failed.")

    async def make_mailer_async():
        with contextmanager(make_mailer)() as mailer:
            yield mailer

    svcs.flask.register_factory(app, Mailer, make_mailer_async if async_factory else make_mailer)
    kit.jobs.enqueue_many([Task(), Task("bad"), Task()])
    kit.drain(raise_errors=False)
    assert ends == ["committed", "rolled back", "committed"]
    assert [each.error and each.error.type for each in kit.jobs.find()] == ["ConnectionError", "RuntimeError", None]


@on_memory
def test_svcs_keeps_its_open_services_where_jobkit_looks_for_them(app, make_kit):
    make_kit()
    service = ExitStack()
    svcs.flask.register_factory(app, Mailer, lambda: service)
    with app.app_context():
        svcs.flask.get(Mailer)
        assert [each for _, each in g.svcs_container._on_close] == [service]


@on_memory
def test_a_returned_job_is_written_by_the_apps_json_provider(app, make_kit):
    kit, seen = make_kit(), []
    job_id = kit.jobs.enqueue(Task("é"))
    app.json.ensure_ascii = False
    app.get("/")(lambda: (current_jobs.get(job_id), {"X-Shop": "north"}))
    app.after_request(lambda response: seen.append(response.json["id"]) or response)
    answer = app.test_client().get("/")
    assert (answer.mimetype, answer.headers["X-Shop"], seen) == ("application/json", "north", [job_id])
    assert answer.data == app.json.response(kit.jobs.get(job_id)).data


@on_memory
def test_a_service_that_is_not_registered_is_named_before_any_job_runs(make_kit):
    kit = make_kit()
    job_id = kit.jobs.enqueue(Task())
    with pytest.raises(ConfigurationError, match=r"'mailer' to MailHandler.*register_factory\(app, Mailer"):
        kit.drain()
    assert kit.jobs.get(job_id).state == "enqueued"


@on_memory
def test_a_class_filter_shares_the_scope_of_the_request_and_then_of_the_handler(app, make_kit):
    made = []

    class Audit(Filter):
        def __init__(self, mailer: Mailer, jobs: JobManager):
            self.mailer = mailer

        def on_creating(self, event):
            self.mailer.sent.append(f"creating for {g.user}")

        async def on_performing(self, event):
            self.mailer.sent.append("performing")

    kit = make_kit(filters=[Audit])
    svcs.flask.init_app(app)  # an app may bring its own registry, even after the kit
    svcs.flask.register_factory(app, Mailer, lambda: made.append(Mailer()) or made[-1])
    with app.test_request_context():
        g.user = "ada"
        svcs.flask.get(Mailer).sent.append("view")
        current_jobs.enqueue(Task())
    kit.drain()
    assert [mailer.sent for mailer in made] == [["view", "creating for ada"], ["performing", "Hello task"]]


def test_one_kit_serves_the_apps_of_a_factory_each_with_its_own_store(tmp_path, closing, monkeypatch):
    monkeypatch.setenv("JOBKIT_URL", "postgresql://127.0.0.1:1/overridden")
    kit = closing(
        JobKit(handlers=[handler_for(Task, lambda job, ctx: kit.jobs.get(ctx.id) and current_app.config["N"])])
    )
    with pytest.raises(ConfigurationError, match="init_app"):
        kit.drain()
    first, second = (new_app(tmp_path, JOBKIT_URL="memory://", N=number) for number in (1, 2))
    for app in (first, second):
        kit.init_app(app)
    kit.handler(handler_for(Other))
    with second.app_context():
        job_id, _ = current_jobs.enqueue_many([Task(), Other()])
        assert (kit.for_app(first).drain(), kit.drain(), kit.jobs.get(job_id).result) == (0, 2, 2)
    with pytest.raises(ConfigurationError, match="JOBKIT_QUEUE"):
        kit.init_app(new_app(tmp_path, JOBKIT_QUEUE="mail"))


@on_memory
def test_a_test_may_put_a_mock_in_place_of_the_manager(app, make_kit):
    make_kit()
    mock = create_autospec(JobManager, instance=True)
    svcs.flask.register_value(app, JobManager, mock)

    @app.post("/<int:number>")
    @inject
    def view(number: "NotImported", jobs: "JobManager"):  # noqa: F821
        jobs.enqueue(Task(str(number)))
        return ""

    app.test_client().post("/7")
    mock.enqueue.assert_called_once_with(Task("7"))


@pytest.mark.parametrize(("name", "value"), [("JOBKIT_URL", "memory://"), ("JOBKIT_RUN_WORKERS", False)])
def test_a_setting_that_is_configured_too_late_is_an_error(app, closing, name, value):
    closing(JobKit(app, records=[Task]))
    app.config[name] = value
    with app.app_context(), pytest.raises(ConfigurationError, match=f"{name} was changed.*before JobKit"):
        current_jobs.enqueue(Task())
    with pytest.raises(ConfigurationError, match=name):
        app.test_client().get("/")


@pytest.mark.parametrize("config", [{"TESTING": True}, {"TESTING": False, "JOBKIT_URL": "memory://"}])
def test_tests_that_each_make_an_app_reach_their_own_through_the_kit(tmp_path, closing, config):
    kit = closing(JobKit(handlers=[handler_for(Task)]))
    for test in ("first", "second"):
        app = new_app(tmp_path / test, **config)
        kit.init_app(app)
        with app.app_context():
            current_jobs.enqueue(Task(test))
        assert_enqueued(kit, Task(test))
        assert (kit.drain(), kit.jobs.count()) == (1, 1)


def test_between_apps_in_service_the_kit_does_not_guess(tmp_path, closing):
    kit, counts = closing(JobKit(handlers=[handler_for(Task)])), []
    apps = [new_app(tmp_path / name, TESTING=False) for name in "ab"]
    for app in apps:
        kit.init_app(app)
    with pytest.raises(ConfigurationError, match=r"2 apps.*for_app"):
        kit.jobs.enqueue(Task())
    with signals.job_enqueued.connected_to(lambda sender, job: counts.append(sender.jobs.count()), kit):
        kit.for_app(apps[0]).jobs.enqueue(Task())
    kit.for_app(apps[0]).close()
    assert (counts, kit.jobs.count()) == ([1], 0)


def test_a_factory_gives_its_app_settings_and_schedules(tmp_path, closing):
    kit = closing(JobKit(records=[Task], url="memory://", recurring=[Recurring("all", Task(), every=60)]))
    first, second = new_app(tmp_path), new_app(tmp_path)
    kit.init_app(first, url="sqlite:///own.db", recurring=[Recurring("own", Task(), every=60)])
    kit.init_app(second, url=None)
    listed = [[each.id for each in kit.for_app(app).jobs.list_recurring()] for app in (first, second)]
    assert listed == [["all", "own"], ["all"]]
    assert [path.name for path in tmp_path.rglob("*.db")] == ["own.db"]
    with pytest.raises(ConfigurationError, match=r"pass filters= to JobKit"):
        kit.init_app(new_app(tmp_path), filters=[])


@on_memory
@pytest.mark.parametrize("handled", [404, JobNotFound])
def test_a_missing_job_is_the_apps_404_unless_it_says_otherwise(app, make_kit, handled):
    app.register_error_handler(handled, lambda error: (type(error).__name__, 404))
    make_kit()
    app.get("/<job_id>")(lambda job_id: current_jobs.get(job_id))
    answer = app.test_client().get("/expired")
    assert (answer.status_code, answer.text) == (404, "NotFound" if handled == 404 else "JobNotFound")


@on_memory
def test_a_missing_parent_is_the_apps_fault_and_no_404(app, make_kit):
    kit, app.testing = make_kit(run_workers=False), False
    gone = kit.jobs.enqueue(Task())
    kit.jobs.delete(gone)
    app.post("/")(lambda: current_jobs.enqueue(Task(), after=gone))
    assert app.test_client().post("/").status_code == 500
