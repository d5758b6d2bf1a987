"""Jobs with threads of their own, and what our threads must not change."""

import subprocess
import sys

import pytest
from support import MEMGAUGE, kinds, warnings


def test_threads_that_each_train_and_leak_finish_with_no_warning(job):
    result = job.write("""
        import threading
        update(), sys.setswitchinterval(1e-4)
        def train():
            weight = torch.ones(16, requires_grad=True)
            optimizer, losses = torch.optim.Adam([weight]), []
            for _ in range(80):
                optimizer.zero_grad()
                losses.append((weight * torch.randn(16)).square().sum())
                losses[-1].backward(), optimizer.step()
        threads = [threading.Thread(target=train) for _ in range(8)]
        [it.start() for it in threads], [it.join() for it in threads]
    """).run("--gc=auto")
    assert (result.stderr, job.report()["devices"][0]["steps"]) == ("", 641)
    assert "killed" not in kinds(job.report())


def test_a_gradient_that_another_thread_is_dropping_is_not_read(job):
    # The finalizer holds the other thread in the middle of `weight.grad = None`.
    result = job.write("""
        import memgauge, threading, weakref
        model = torch.nn.Linear(64, 64)
        model(torch.ones(64)).sum().backward()
        is_dropping, may_finish = threading.Event(), threading.Event()
        weakref.finalize(model.weight.grad, lambda: (is_dropping.set(), may_finish.wait()))
        (thread := threading.Thread(target=model.zero_grad)).start()
        if is_dropping.wait(10):
            with memgauge.Session("memgauge-out"):
                update()
        may_finish.set(), thread.join()
        print(model.weight.grad)
    """).python()
    assert (result.stdout, warnings(result)) == ("None\n", [])


@pytest.mark.skipif(sys.version_info < (3, 12), reason="older Pythons do not warn")
def test_a_fork_is_warned_of_only_if_the_job_has_threads_of_its_own(job):
    result = job.write("""
        import memgauge, threading, warnings
        def fork():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                os.waitpid(os.fork() or os._exit(0), 0)
            print(len(caught))
        with memgauge.Session("memgauge-out", gc="auto") as session:
            spike(1), session.step(), fork()
            threading.Thread(target=time.sleep, args=(9,), daemon=True).start()
            fork()
    """).python()
    assert result.stdout == "0\n1\n"


def test_a_threads_first_cuda_event_does_not_wait_for_a_library_that_is_being_loaded(job):
    # The loader's lock is held until the other thread has freed its tensor, or for 20 seconds.
    (job.folder / "slow.c").write_text("""
        #include <unistd.h>
        int was_freed_meanwhile;
        __attribute__((constructor)) static void start(void) {
            write(101, "", 1);
            for (int i = 0; i < 2000 && !was_freed_meanwhile; i++) {
                was_freed_meanwhile = access("freed", F_OK) == 0;
                usleep(10000);
            }
        }
    """)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "slow.c", "-o", "slow.so"], cwd=job.folder, check=True
    )
    job.write("""
        import ctypes, memgauge, threading
        kept, (reader, writer), is_ready = [spike(1, "cuda")], os.pipe(), threading.Event()
        os.dup2(writer, 101)
        def free():
            # PyTorch itself takes the loader's lock at a thread's first tensor.
            spike(1, "cuda"), is_ready.set()
            os.read(reader, 1), kept.clear(), os.mkdir("freed")
        (thread := threading.Thread(target=free)).start()
        is_ready.wait()
        with memgauge.Session("memgauge-out"):
            ctypes.CDLL(None).dlopen(b"./slow.so", 2), thread.join()
        print(ctypes.c_int.in_dll(ctypes.CDLL("./slow.so"), "was_freed_meanwhile").value)
    """)
    # With `-E`, only the session records.
    result = job.check(0, [MEMGAUGE, "dry-run", "--gpu=h100", "--", sys.executable, "-E", "job.py"])
    assert (result.stdout, job.gpu()["final_requested_bytes"]) == ("1\n", 0)
