import multiprocessing
import threading

from raytrain_jobs.storage.folder import RunFolder


def test_a_process_that_is_forked_during_a_request_can_reach_the_store(s3_bucket):
    """As a loader process is, while the lease is renewed."""
    (run := RunFolder.at(s3_bucket.uri)).write("a", b"")
    done = threading.Event()

    def ask_again_and_again():
        while not done.is_set():
            run.exists("a")

    (thread := threading.Thread(target=ask_again_and_again)).start()
    try:
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=lambda: RunFolder.at(s3_bucket.uri).read("a"))
            child.start()
            child.join(20)
            child.kill()
            assert child.exitcode == 0
    finally:
        done.set()
        thread.join()
