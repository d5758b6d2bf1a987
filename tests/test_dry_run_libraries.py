"""The workspaces of closed libraries in a dry run, and the ranges that they give its verdict."""

import pytest
from support import MiB, cli

# The input and the output take 256 MiB each, and so does a channels-last copy of either.
CONVOLUTION = """
    x = torch.ones(32, 64, 256, 256, device="cuda", dtype=torch.half)
    y = torch.nn.Conv2d(64, 64, 3, padding=1, bias=False).to(x)(x)
"""


def test_a_convolution_takes_copies_of_what_it_must_convert(job):
    result = job.write("""
        def workspace(dtype, layout=torch.contiguous_format):
            x, w = (torch.ones(it, 64, 16, 16, device="cuda") for it in (512, 64))
            x, w = (it.to(dtype, memory_format=layout) for it in (x, w))
            torch.cuda.reset_peak_memory_stats()
            y = torch.nn.functional.conv2d(x, w, padding=8)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            sizes = {"": 0, "xw": x.nbytes + w.nbytes, "xwy": x.nbytes + w.nbytes + y.nbytes}
            return min(sizes, key=lambda it: abs(sizes[it] - extra))
        found = [workspace(torch.half), workspace(torch.half, torch.channels_last)]
        found.append(workspace(torch.float))
        torch.backends.cudnn.allow_tf32 = False
        print([*found, workspace(torch.float)])
    """).dry_run()
    assert result.stdout.startswith("['xwy', '', 'xwy', '']\n")


@pytest.mark.parametrize(
    ("capacity", "fits", "words"),
    [
        (2150, True, "It fits"),
        (1550, None, "cannot tell whether it fits"),
        (1150, False, "It does not fit"),
    ],
)
def test_there_is_no_verdict_if_the_capacity_is_inside_the_range(job, capacity, fits, words):
    result = job.write(CONVOLUTION).dry_run(f"--capacity={capacity}MiB", code=int(fits is False))
    fit = job.gpu()["fit"]
    assert (fit["fits"], words in result.stdout) == (fits, True)
    assert fit["min_needed_bytes"] == pytest.approx((768 + 512) * MiB, abs=8 * MiB)
    assert fit["max_needed_bytes"] == pytest.approx((768 + 1024) * MiB, abs=8 * MiB)
    assert "the workspace of cuDNN's convolutions is an estimate" in " ".join(result.stdout.split())
    assert cli("check", job.out).returncode == int(not fits)


def test_an_estimate_far_from_the_peak_gives_no_range(job):
    result = job.write(CONVOLUTION + "    spike(4000, 'cuda')").dry_run()
    fit = job.gpu()["fit"]
    assert (fit["min_needed_bytes"], "cuDNN" in result.stdout) == (fit["max_needed_bytes"], False)


def test_tensors_as_large_as_a_workspace_are_not_in_doubt(job):
    job.write("""
        weights = [torch.empty(2048, 2048, device="cuda") for _ in range(100)]
        torch.nn.init.orthogonal_(weights[0])
    """).dry_run()
    fit = job.gpu()["fit"]
    assert fit["max_needed_bytes"] - fit["min_needed_bytes"] == pytest.approx(
        32 * MiB, abs=16 * MiB
    )


def test_the_trials_of_cudnn_benchmark_are_explained_and_are_no_retries(job):
    job.write("""
        torch.backends.cudnn.benchmark = True
        for size in range(100, 106):
            torch.conv2d(*(torch.ones(64, 64, it, it, device="cuda") for it in (size, 3)))
    """).dry_run()
    found = job.report()
    assert found["findings"] == []
    assert any("give way when memory is short" in it for it in found["notes"])


def test_attention_with_wide_heads_runs_on_a_b200(job):
    job.write("""
        q = torch.ones(1, 8, 4096, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for _ in range(2):
            y = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
            y.sum().backward()
    """).dry_run("--gpu", "b200")
    # The input, the output and three gradients take 16 MiB each, and a sum in float32 takes 32.
    assert job.gpu()["peak_requested_bytes"] >= (5 * 16 + 32) * MiB


def test_solvers_and_sparse_products_go_on_with_an_estimate(job):
    result = job.write("""
        for shape in ((8, 8), (20, 16, 16), (2048, 2048)):
            a = torch.nn.Parameter(torch.ones(shape, device="cuda")).square().detach()
            for name in ("qr", "svd", "eigh", "eig", "cholesky", "inv", "slogdet", "pinv"):
                getattr(torch.linalg, name)(a)
            torch.linalg.solve(a, a), torch.linalg.lstsq(a, a)
        edges = torch.tensor([[0, 0, 1, 0], [1, 2, 2, 1]], device="cuda")
        graph = torch.sparse_coo_tensor(edges, torch.ones(4, device="cuda"), (3, 3)).coalesce()
        x = torch.ones(3, 8, device="cuda", requires_grad=True)
        (torch.sparse.mm(graph, x) + graph.to_sparse_csr() @ x).sum().backward()
        print(graph.indices().tolist())
    """).dry_run()
    assert result.stdout.startswith("[[0, 0, 1], [1, 2, 2]]\n")
    assert "the workspace of torch.linalg is an estimate" in " ".join(result.stdout.split())
    assert (job.gpu()["fit"]["fits"], "guess" in result.stdout) == (True, False)


def test_managed_memory_is_not_counted_and_the_report_says_so(job):
    result = job.write("""
        import ctypes
        runtime, address = ctypes.CDLL(None), ctypes.c_void_p()
        free = torch.cuda.mem_get_info()[0]
        assert runtime.cudaMallocManaged(ctypes.byref(address), ctypes.c_size_t(1 << 30), 1) == 0
        ctypes.memset(address, 1, 64)
        assert (torch.cuda.mem_get_info()[0], runtime.cudaFree(address)) == (free, 0)
        spike(1, "cuda")
    """).dry_run()
    assert "The job uses managed memory" in result.stdout


def test_flash_attention_2_needs_no_package_and_no_dense_mask(job):
    result = job.write("""
        import importlib.util, transformers
        config = transformers.LlamaConfig(
            vocab_size=100, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
            num_attention_heads=2, num_key_value_heads=1, use_cache=False, dtype=torch.bfloat16,
        )
        ids = torch.ones(2, 8192, dtype=torch.long, device="cuda")
        (mask := ids.clone())[0, 8000:] = 0
        for kind in ("sdpa", "flash_attention_2"):
            assert not importlib.util.find_spec("flash_attn")
            model = transformers.AutoModel.from_config(config, attn_implementation=kind).cuda()
            torch.cuda.reset_peak_memory_stats()
            model(ids, attention_mask=mask)[0].sum().backward()
            print(torch.cuda.max_memory_allocated() > 2 * 8192 * 8192 * 2, end=" ")
    """).dry_run()
    assert result.stdout.startswith("True False")
    assert "flash-attn is not installed here" in result.stdout


def test_a_job_can_load_the_runtime_by_its_name_in_a_toolkit(job):
    job.write("""
        import ctypes
        runtime, limit = ctypes.CDLL("libcudart.so"), ctypes.c_size_t()
        assert runtime.cudaDeviceSetLimit(5, 128) == 0
        assert runtime.cudaDeviceGetLimit(ctypes.byref(limit), 5) == 0
        spike(3, "cuda")
    """).dry_run()
    assert job.gpu()["peak_requested_bytes"] == 3 << 20


@pytest.mark.parametrize("shares_blocks", [True, False])
def test_frees_that_would_wait_on_a_real_gpu_are_mentioned(job, shares_blocks):
    job.write(f"""
        stream = torch.cuda.Stream()
        for _ in range(3):
            blocks = [spike(100, "cuda") for _ in range(4)]
            {"[it.record_stream(stream) for it in blocks]" * shares_blocks}
            del blocks
            update()
    """).dry_run()
    notes = " ".join(job.report()["notes"])
    assert ("400 MiB is freed while another stream may still use it" in notes) == shares_blocks


def test_attention_with_shared_keys_peaks_as_on_an_h100(job):
    result = job.write("""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        q, k, v = (torch.ones(1, heads, 4096, 128, device="cuda").bfloat16().requires_grad_()
                   for heads in (32, 8, 8))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        gradient = torch.ones_like(y)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y.backward(gradient)
        print(torch.cuda.max_memory_allocated() - before)
    """).dry_run()
    assert int(result.stdout.split()[0]) == pytest.approx(176.5 * MiB, abs=2 * MiB)


def test_the_range_of_a_batch_of_eigenvalues_has_what_an_h100_takes(job):
    job.write("torch.linalg.eigh(torch.eye(16, device='cuda').repeat(1024, 1, 1))").dry_run()
    fit = job.gpu()["fit"]
    assert fit["max_needed_bytes"] - fit["overhead_bytes"] >= 308 * MiB
