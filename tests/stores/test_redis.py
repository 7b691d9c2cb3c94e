import time
from dataclasses import replace

import pytest

from jobkit_core import ConfigurationError, JobKit, StoreUnavailable
from jobkit_core.stores import formats
from jobkit_core.stores.redis.connection import RedisConnection
from jobkit_core.stores.suite import sample_job
from tests.support.certificates import self_signed
from tests.support.kits import PATIENCE, Task, eventually, handler_for
from tests.support.network import free_port
from tests.support.proxy import Proxy
from tests.support.servers import RedisServer, SentinelServer
from tests.support.stores import running

INBOX = "{jobkit}:incoming"


@pytest.fixture
def server():
    with running(RedisServer("--appendfsync", "always")) as server:
        yield server


@pytest.fixture
def kit_on(closing):
    return lambda url, **options: closing(JobKit(handlers=[handler_for(Task)], url=url, **options))


def test_it_carries_on_after_a_script_flush_and_after_a_crash(server, kit_on):
    kit = kit_on(server.url(), poll_interval=600)
    with kit.worker():
        before = kit.jobs.enqueue(Task(), delay=0.5)
        server.execute("SCRIPT", "FLUSH")
        flushed = kit.jobs.enqueue(Task(), delay=0.5)
        server.kill()
        server.start()
        for job_id in (before, flushed, kit_on(server.url()).jobs.enqueue(Task())):
            assert kit.jobs.wait(job_id, PATIENCE).state == "succeeded"


def test_a_server_that_may_evict_jobs_is_refused(server, kit_on):
    server.execute("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    with pytest.raises(ConfigurationError, match=r"allkeys-lru.*maxmemory-policy to noeviction"):
        kit_on(server.url()).jobs.enqueue(Task())
    assert server.execute("DBSIZE") == 0
    server.execute("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    kit_on(server.url()).jobs.enqueue(Task())
    assert {server.execute("TTL", key) for key in server.execute("KEYS", "*")} == {-1}


def test_redis_6_0_is_accepted_and_only_its_backup_is_refused(kit_on, monkeypatch):
    info = RedisConnection.info
    monkeypatch.setattr(RedisConnection, "info", lambda *given: info(*given) | {"redis_version": "6.0.14"})
    with running(RedisServer("--rename-command", "COPY", "")) as server:
        kit = kit_on(server.url())
        kit.jobs.enqueue(Task())
        assert kit.drain() == 1
        monkeypatch.setattr(formats, "FORMAT", formats.FORMAT + 1)
        with pytest.raises(ConfigurationError, match=r"backup=True needs Redis 6\.2"):
            kit_on(server.url(), on_old_format="drop", backup=True).jobs.count()
        assert kit.jobs.count() == 1


def test_a_full_server_refuses_new_jobs_whole_and_lets_workers_go_on(server, kit_on):
    kit = kit_on(server.url())
    kit.jobs.enqueue_many([Task()] * 3)
    server.execute("CONFIG", "SET", "maxmemory", "1")
    with pytest.raises(StoreUnavailable, match="Raise maxmemory"):
        kit.jobs.enqueue_many([Task()] * 3)
    assert (kit.drain(), kit.jobs.count()) == (3, 3)


def test_keys_share_a_hash_tag_and_go_with_their_jobs(server, kit_on):
    kit = kit_on(server.url(), namespace="shop")
    jobs = kit.jobs.for_tenant("acme")
    with jobs.batch(idempotency_key="k") as batch:
        batch.enqueue(Task(), correlation_id="c", delay=60)
    ids = [jobs.enqueue(Task(), after=batch.id), jobs.enqueue(Task(), unique_key="u"), batch.id]
    assert all(key.startswith(b"{shop}:") for key in server.execute("KEYS", "*"))
    assert all(map(jobs.delete, ids))
    assert {server.execute("TYPE", key) for key in server.execute("KEYS", "*")} == {b"string"}  # the format and fences


def test_the_number_of_keys_does_not_grow_with_tenants_or_jobs(server, kit_on):
    """A cluster moves a slot key by key, and the namespace waits until the last has moved."""
    kit, sizes = kit_on(server.url()), []
    for number in range(3):
        with kit.jobs.for_tenant(f"tenant{number}").batch(idempotency_key=str(number)) as batch:
            batch.enqueue(Task(), queue=f"queue{number}", correlation_id=str(number))
            batch.then(Task())
        sizes.append(server.execute("DBSIZE"))
    assert len(set(sizes)) == 1


def test_a_batch_takes_one_round_trip(server, kit_on):
    jobs = kit_on(server.url()).jobs
    jobs.enqueue(Task())
    server.execute("CONFIG", "RESETSTAT")
    jobs.enqueue_many([Task()] * 5000)
    assert server.execute("INFO", "commandstats")["cmdstat_evalsha"]["calls"] == 1


@pytest.mark.parametrize(
    ("login", "database", "advice"),
    [
        ("app:hunter2-wrong@", 0, "user and password"),
        ("nobody:hunter2@", 0, "user and password"),
        ("app:hunter2@", 99, "database number"),
        ("no-scripts:hunter2@", 0, "eval.*Grant"),
        ("no-hashes:hunter2@", 0, "Grant"),
    ],
)
def test_a_refusal_says_what_is_wrong_at_once(server, kit_on, login, database, advice):
    for user, denied in (("app", "+@all"), ("no-scripts", "-@scripting"), ("no-hashes", "-@hash")):
        server.execute("ACL", "SETUSER", user, "on", ">hunter2", "~*", "+@all", denied)
    kit = kit_on(f"redis://{login}127.0.0.1:{server.port}/{database}", store_timeout=600)
    with pytest.raises(StoreUnavailable, match=advice) as caught:
        kit.jobs.enqueue(Task())
    assert "hunter2" not in str(caught.value)


def test_the_documented_acl_is_enough_with_the_options_of_the_apps_own_url(server, kit_on):
    rules = "on >p@ss/word ~{jobkit}:* resetchannels &{jobkit}:* +@all -@dangerous +info"
    server.execute("ACL", "SETUSER", "app", *rules.split())
    url = f"VALKEY://app:p%40ss%2Fword@127.0.0.1:{server.port}?decode_responses=True&socket_timeout=0.000001"
    kit = kit_on(url, poll_interval=600)
    with kit.worker():
        assert kit.jobs.wait(kit_on(url).jobs.enqueue(Task()), PATIENCE).state == "succeeded"
    assert kit.runtime.store.review() == []


def test_tls_checks_the_servers_certificate(kit_on, tmp_path):
    (key, certificate), port = self_signed(tmp_path), free_port()
    tls = ["--tls-port", str(port), "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with running(RedisServer(*tls, "--requirepass", "hunter2")):
        url = f"rediss://:hunter2@127.0.0.1:{port}"
        with pytest.raises(StoreUnavailable, match="ssl_ca_certs"):
            kit_on(url, store_timeout=600).jobs.count()
        kit = kit_on(f"{url}?ssl_ca_certs={certificate}&ssl_cert_reqs=CERT_REQUIRED")
        kit.jobs.enqueue(Task())
        assert kit.drain() == 1


@pytest.mark.parametrize(("setting", "fix"), [("appendonly", "appendonly to yes"), ("appendfsync", "everysec")])
def test_a_review_names_each_setting_that_can_lose_jobs(server, kit_on, setting, fix):
    store = kit_on(server.url()).runtime.store
    assert store.review() == []
    server.execute("CONFIG", "SET", setting, "no")
    assert fix in store.review()[0][1]


def test_a_server_that_keeps_no_log_is_reported_at_the_start(server, kit_on, caplog):
    kit_on(server.url()).jobs.count()
    assert not caplog.text
    server.execute("CONFIG", "SET", "appendonly", "no")
    kit_on(server.url()).jobs.count()
    assert "Set appendonly to yes" in caplog.text


@pytest.mark.parametrize(
    ("command", "advice"),
    [("CONFIG SET min-replicas-to-write 1", "min-replicas-to-write"), ("REPLICAOF 127.0.0.1 {}", "primary")],
)
def test_a_server_that_takes_no_writes_for_now_is_waited_for(server, kit_on, command, advice):
    kit = kit_on(server.url(), store_timeout=1)
    kit.jobs.count()
    server.execute(*command.format(server.port).split())
    with pytest.raises(StoreUnavailable, match=f"after 1 s.*{advice}"):
        kit.jobs.enqueue(Task())


@pytest.mark.parametrize("is_first_start", [False, True])
def test_it_follows_an_address_that_moves_to_the_new_primary(server, kit_on, is_first_start):
    with running(RedisServer()) as successor, Proxy(server.port) as address:
        kit = kit_on(address.route(server.url()))
        if is_first_start:
            kit.runtime.store._connection.execute("PING")
        else:
            kit.jobs.enqueue(Task())
        address._target = ("127.0.0.1", successor.port)
        server.execute("REPLICAOF", "127.0.0.1", successor.port)
        job_id = kit.jobs.enqueue(Task())
        assert kit_on(successor.url()).jobs.get(job_id).state == "enqueued"


def test_it_follows_sentinel_through_a_failover(server, kit_on):
    server.execute("CONFIG", "SET", "repl-diskless-sync-delay", "0")
    with running(RedisServer("--replicaof", "127.0.0.1", str(server.port))) as replica:
        eventually(lambda: replica.execute("INFO")["master_link_status"] == "up")
        with running(SentinelServer(server)) as sentinel:
            url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/jobs/3"
            kit = kit_on(url, store_timeout=PATIENCE)
            before = kit.jobs.enqueue(Task())
            eventually(lambda: replica.execute("INFO").get("db3") == server.execute("INFO")["db3"])
            eventually(lambda: "'ok'" in str(sentinel.execute("SENTINEL", "REPLICAS", "jobs")))
            server.kill()
            sentinel.execute("SENTINEL", "FAILOVER", "jobs")
            with kit.worker():
                for job_id in (kit.jobs.enqueue(Task()), before):
                    assert kit.jobs.wait(job_id, PATIENCE).state == "succeeded"
            with pytest.raises(ConfigurationError, match=r"redis\+sentinel://"):
                kit_on(sentinel.url()).jobs.count()
            with pytest.raises(StoreUnavailable, match="service's name"):
                kit_on(url.replace("jobs", "other"), store_timeout=0.5).jobs.count()


@pytest.fixture
def warm_kit_on(kit_on):
    """A kit past its first job, so that its jobs go through the inbox."""

    def warm_kit_on(url, **options):
        kit = kit_on(url, **options)
        kit.jobs.delete(kit.jobs.enqueue(Task(), delay=60))
        return kit

    return warm_kit_on


@pytest.mark.parametrize("at_once", [1, 7, 300])
def test_the_inbox_stays_short_with_no_reader_also_after_a_script_flush(server, warm_kit_on, at_once):
    jobs, ids = warm_kit_on(server.url()).jobs, []
    server.execute("SCRIPT", "FLUSH")
    while len(ids) < 1110:
        ids += jobs.enqueue_many([Task()] * at_once)
    eventually(lambda: server.execute("LLEN", INBOX) * at_once < 50)
    assert [job.id for job in jobs.find(limit=None)] == ids[::-1]


def test_a_reply_that_nobody_waited_for_is_not_taken_for_a_later_one(server, warm_kit_on):
    jobs = warm_kit_on(server.url()).jobs
    jobs.enqueue_many([Task()] * 100)
    assert jobs.count() == 100
    jobs.enqueue_many([Task()] * 100)
    time.sleep(1.1)  # so that the connection is checked before its next use
    assert jobs.count() == 200


def test_a_producer_that_may_no_longer_index_its_jobs_is_told_and_loses_none(server, warm_kit_on):
    server.execute("ACL", "SETUSER", "producer", "on", ">secret", "~*", "+@all")
    jobs, ids = warm_kit_on(server.url().replace("//", "//producer:secret@")).jobs, []
    server.execute("ACL", "SETUSER", "producer", "-@scripting")

    def fill():
        for _ in range(5):
            ids.extend(jobs.enqueue_many([Task()] * 100))

    with pytest.raises(StoreUnavailable, match="Grant"):
        fill()
    assert warm_kit_on(server.url()).drain() == len(ids) > 0


def test_a_job_that_came_to_the_inbox_twice_runs_once(server, warm_kit_on):
    kit = warm_kit_on(server.url())
    job = sample_job(name="Task", run_at=1)
    for twin in (job, replace(job, run_at=2)):
        kit.runtime.store.insert([twin])
    assert (server.execute("LLEN", INBOX), kit.drain()) == (2, 1)


def test_jobs_in_the_inbox_outlast_a_crash_and_run_on_a_full_server(server, warm_kit_on):
    kit = warm_kit_on(server.url())
    kit.jobs.enqueue(Task())
    server.kill()
    server.start()
    server.execute("CONFIG", "SET", "maxmemory", "1")
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        kit.jobs.enqueue(Task())
    assert (server.execute("LLEN", INBOX), kit.drain()) == (1, 1)


@pytest.mark.parametrize("denied", ["-@sortedset", "-zadd", "-hset"])
def test_a_reader_that_lacks_a_privilege_loses_no_job_of_the_inbox(server, warm_kit_on, denied):
    server.execute("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@all")
    kit, reader = warm_kit_on(server.url()), warm_kit_on(server.url().replace("//", "//reader:secret@"))
    server.execute("ACL", "SETUSER", "reader", denied)
    kit.jobs.enqueue(Task())
    with pytest.raises(StoreUnavailable, match="Grant"):
        reader.jobs.count()
    assert kit.drain() == 1


def test_a_worker_is_woken_after_a_run_of_jobs_that_nobody_took(server, warm_kit_on):
    jobs = warm_kit_on(server.url()).jobs
    early = [jobs.enqueue(Task()) for _ in range(3)]
    with warm_kit_on(server.url(), poll_interval=600).worker():
        jobs.wait(early[-1], PATIENCE)
        for _ in range(3):
            assert jobs.wait(jobs.enqueue(Task()), PATIENCE).state == "succeeded"


def test_a_function_gives_each_new_connection_its_password_also_for_the_sentinels(server, kit_on):
    with running(SentinelServer(server)) as sentinel:
        password = None

        def url():
            login = f"sentinel_username=app&sentinel_password={password}"
            return f"redis+sentinel://app:{password}@127.0.0.1:{sentinel.port}/jobs?{login}"

        kit = kit_on(url, store_timeout=PATIENCE)
        for password in ("first", "second"):
            for each in (server, sentinel):
                each.execute("ACL", "SETUSER", "app", "on", "resetpass", f">{password}", "~*", "+@all")
                each.execute("CLIENT", "KILL", "USER", "app")
            kit.jobs.enqueue(Task())
            assert kit.drain() == 1
        assert b"user=app" in sentinel.execute("CLIENT", "LIST")
