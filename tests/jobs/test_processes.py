"""Real processes, really killed: alone, under accelerate and on Ray."""

import ipaddress
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import psutil
import pytest

import mmdecode as mm
from tests.conftest import unavailable
from tests.support import batch
from tests.support.batch import essence, read

SETTINGS = {"temperature": 1.0, "max_new_tokens": 12, "batch_size": 2}
RECORDS = 120


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_folder):
    """The arguments of a run, and the answers of an unbroken one."""
    folder = tmp_path_factory.mktemp("job")
    questions = batch.questions(folder, photos=RECORDS // 2, each=2)
    whole = mm.run(questions, folder / "whole.jsonl", model=tiny_folder, methods="vcd", progress=False, **SETTINGS)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    return ["-m", "mmdecode", "run", str(questions), "--model", tiny_folder, "-m", "vcd", *flags], essence(whole)


def resume(arguments, output):
    return mm.run(arguments[3], output, model=arguments[5], methods="vcd", progress=False, **SETTINGS)


@contextmanager
def started(arguments, folder, **variables):
    with (folder / "log").open("w") as log:
        process = psutil.Popen([sys.executable, *arguments], stdout=log, stderr=log, env=batch.environment(**variables))
    process.log = folder / "log"
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for own in [*process.children(recursive=True), process]:
                own.kill()
        process.wait()


def wait_for(condition, process):
    while not (result := condition()):
        assert process.poll() is None, process.log.read_text()
        time.sleep(0.02)
    return result


def count(*paths):
    return sum(path.read_bytes().count(b"\n") for path in paths if path.exists())


def test_a_second_run_is_refused_and_a_killed_one_resumes(job, tmp_path):
    (arguments, whole), output = job, tmp_path / "out.jsonl"
    with started([*arguments, "-o", output], tmp_path) as process:
        wait_for(lambda: count(output) > 5, process)
        process.suspend()
        with pytest.raises(mm.MMDecodeError, match="Another run is writing"):
            resume(arguments, output)
    summary = resume(arguments, output)
    assert 5 < summary.resumed < RECORDS and essence(summary) == whole


def test_bad_input_exits_without_importing_torch(tmp_path):
    script = "import atexit, sys, mmdecode.cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    arguments = ["run", tmp_path, "--images", tmp_path / "nowhere", "-o", tmp_path / "out.jsonl"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, env=batch.environment())
    assert (done.returncode, done.stdout.strip()) == (2, b"False") and b"Traceback" not in done.stderr


def test_accelerate_resumes_after_a_killed_worker(job, tmp_path):
    (arguments, whole), output = job, tmp_path / "out.jsonl"
    launch, loopback = batch.accelerate()
    command = [*launch, *arguments, "--device=cpu", "-o", output]
    with started(command, tmp_path, **loopback) as process:
        (part,) = wait_for(lambda: [path for path in tmp_path.glob(".*.parts/1-*") if count(path) > 5], process)
        (victim,) = [child for child in process.children(recursive=True) if f"-{child.pid}-" in part.name]
        victim.kill()
        assert process.wait() != 0
    saved = count(output, part)
    assert 5 < saved < RECORDS
    with started(command, tmp_path, **loopback) as process:
        assert process.wait() == 0, process.log.read_text()
    assert process.log.read_text().count(f"{saved} earlier") == 1
    assert essence(read(output)) == whole
    assert {path.name for path in tmp_path.iterdir()} == {"log", "out.jsonl", "out.jsonl.manifest.json"}


def test_ray_outlives_a_slow_start_and_a_killed_worker_and_stays_on_this_machine(job, tmp_path):
    if not find_spec("ray"):
        unavailable("ray is not installed")
    (arguments, whole), output = job, tmp_path / "out.jsonl"
    # By this limit of Ray's, every start is too slow.
    variables = {"RAY_ADDRESS": "local", "RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S": "0.01"}
    with started([*arguments, "--backend=ray", "--workers=2", "-o", output], tmp_path, **variables) as process:
        wait_for(lambda: count(output), process)
        family = {child: " ".join(child.cmdline()) for child in [process, *process.children(recursive=True)]}
        actors = [child for child, title in family.items() if title.startswith("ray::MapWorker")]
        links = [(title, link) for child, title in family.items() for link in child.net_connections()]
        assert len(actors) == 2 and count(output) < RECORDS
        max(actors, key=lambda actor: ".submit" in family[actor]).kill()
        assert process.wait() == 0, process.log.read_text()
    assert essence(read(output)) == whole
    assert not any("dashboard.py" in title for title in family.values())
    for title, link in links:
        assert ipaddress.ip_address(link.laddr.ip.removeprefix("::ffff:")).is_loopback, (title, link)
