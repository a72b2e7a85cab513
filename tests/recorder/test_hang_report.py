"""The hang report, from the files of the real recorder."""


def test_a_launch_that_gets_no_kernel_is_a_hang_once_the_process_is_quiet(with_doubles):
    code = """
        gpu = Gpu()
        gpu.launch(3)
        gpu.called()
        time.sleep(3)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    summary = with_doubles(code, status=-9).check(status=1)
    [stream] = summary["waiting"]["groups"][0]["processes"][0]["streams"]
    assert (summary["hung"], stream["name"], stream["queued"]) == (True, "cudaLaunchKernel", [])
