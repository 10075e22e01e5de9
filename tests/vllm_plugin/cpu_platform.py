"""A Hopper card as vLLM sees it, played by the CPU. Import it before anything else of vLLM's.

The engine is vLLM's own: its scheduler, GPU model runner, models, loader, choice of kernels and
compiler. Its Triton kernels run in Triton's interpreter, and its CUDA kernels as their formulas.
Batches are padded to the sizes of piecewise graphs, but nothing is captured.
"""

# ruff: noqa: E402

import contextlib
import ctypes
import gc
import os
from unittest.mock import MagicMock

import torch

from vllm_plugin.engines import DRIVER_STUB

ctypes.CDLL(DRIVER_STUB)  # vLLM's libraries, which declare its ops, are linked to the driver
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch._inductor.compile_fx
import triton.language as tl
import vllm.platforms
from triton.runtime.interpreter import InterpreterBuilder
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

MEMORY = 80 * 2**30


def giving(value):
    return staticmethod(lambda *_, **__: value)


class Hopper(NonNvmlCudaPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_count = giving(2)
    get_device_capability = giving(DeviceCapability(9, 0))
    get_device_name = giving("a stand-in")
    get_device_total_memory = giving(MEMORY)
    num_compute_units = giving(132)
    is_integrated_gpu = is_pin_memory_available = use_custom_allreduce = giving(False)
    logical_device_id_to_visible_device_id = get_current_memory_usage = giving(0)
    get_global_graph_pool = set_device = giving(None)
    get_device_communicator_cls = giving(f"{__name__}.Communicator")
    get_static_graph_wrapper_cls = giving(f"{__name__}.uncaptured")


def uncaptured(runnable, **_):
    return runnable


vllm.platforms._current_platform = Hopper()

import vllm.v1.worker.cpu.shm  # vLLM's own stand-ins for streams, events and pinned memory
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.model_executor.kernels.linear.fp8 import deep_gemm
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.models import registry
from vllm.v1.attention.backends import flash_attn, triton_attn
from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu import cudagraph_utils, model_runner

from vllm_plugin import cpu_kernels


class Communicator(DeviceCommunicatorBase):
    def all_reduce(self, input_):
        """Out of place, as NCCL's is: a compiled graph may use the input's memory again."""
        return super().all_reduce(input_.clone())


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.init_snapshot = MagicMock(free_memory=MEMORY)
        self._init_workspace_and_model_runner()


def dot(builder, a, b, *rest, stock=InterpreterBuilder.create_dot):
    """Triton's interpreter would multiply bf16 as integers."""
    a, b = (builder.cast_impl(x, tl.float32) if x.dtype.is_bf16() else x for x in (a, b))
    return stock(builder, a, b, *rest)


def wide_tiles(*args, stock=fused_moe.get_default_config):
    """The interpreter's time is in the number of tiles."""
    return stock(*args) | {"BLOCK_SIZE_N": 512, "BLOCK_SIZE_K": 256}


InterpreterBuilder.create_dot = dot
fused_moe.get_default_config = wide_tiles
torch._inductor.config.cpp.vec_isa_ok = False  # each engine would take seconds to find out
gc.collect = lambda *_: 0  # and as long to free GPU memory that it does not have
torch.accelerator.max_memory_allocated = lambda *_: 0
torch.cuda.get_device_capability = lambda *_: (9, 0)
cudagraph_utils.graph_capture = lambda *_: contextlib.nullcontext(MagicMock())
gpu_worker.kernel_warmup = model_runner.GPUModelRunner._dummy_sampler_run = lambda *_, **__: None
registry._run_in_subprocess = lambda inspect: inspect()  # another process would find no card
deep_gemm.fp8_gemm_nt = cpu_kernels.fp8_gemm_nt
deep_gemm.deepgemm_post_process_fp8_weight_block = lambda wq, ws, **_: (wq, ws)
flash_attn.flash_attn_varlen_func = triton_attn.unified_attention = cpu_kernels.paged_attention
mla_attention.PIN_MEMORY = False
triton_mla.decode_attention_fwd = cpu_kernels.latent_attention
Hopper.get_mla_prefill_backend_cls = giving(CPUSDPAMLAPrefillBackend)
flash_attn.get_scheduler_metadata = lambda **_: None

OPTIONS = {
    "worker_cls": f"{__name__}.Worker",
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "block_size": 16,
    "attention_config": {"flash_attn_version": 3},  # 4 wants larger blocks for fp8
    "compilation_config": {
        "cudagraph_mode": "PIECEWISE",
        "prefill_cudagraph_capture_token_sizes": [1, 4, 16],
    },
    # As it is under the compiler. An eager model would call more of vLLM's kernels.
    "ir_op_priority": {
        op: ["native"] for op in ("rms_norm", "fused_add_rms_norm", "rotary_embedding")
    },
}
