"""Pipeline parallelism for a single sample: different threads run different stages on different blocks of steps."""

from llvmlite import ir

from hybridc.backends.event.kernels.forward import FORWARD_SIGNATURE, emit_stage_loop
from hybridc.backends.event.llvm.function import Function
from hybridc.backends.event.llvm.values import Variable
from hybridc.backends.event.plan.buffers import CACHE_LINE
from hybridc.backends.event.plan.layout import PIPELINE_DEPTH, Layout

COUNTER_STRIDE = CACHE_LINE // 2  # one int64 counter per cache line, to avoid false sharing


def build_pipeline(module: ir.Module, layout: Layout, stages: list[list[Function]]) -> None:
    """Add the `pipeline` kernel, which any number of threads call between `begin` and `end`.

    Each thread passes its own `temp` array. The shared `progress` array must be zero initially. It counts the claimed
    tasks, and then the finished blocks of each stage. Tasks are claimed along the diagonals of the (block, stage) grid,
    so a task's dependencies are always claimed before it and the threads cannot deadlock.

    Args:
        module: The module that contains the forward kernel.
        layout: The backbone's layout.
        stages: The result of `build_forward`.
    """
    fn = Function(module, "pipeline", FORWARD_SIGNATURE)
    block_steps, stage_count = max(1, layout.block_steps // PIPELINE_DEPTH), len(stages)
    depth = layout.block_steps // block_steps  # the number of blocks in flight that fit in the spike rings
    stage_lag, block_count = -(-stage_count // depth), (fn.args.step_count + (block_steps - 1)) // block_steps
    task_counter, stage_counters = fn.args.progress, fn.args.progress + COUNTER_STRIDE
    task = Variable(fn, task_counter.increment_atomically())
    with fn.flush_denormals(), fn.while_loop(lambda: task.value < (block_count + depth) * (stage_lag * depth)):
        diagonal, block_lag = task.value // depth, depth - 1 - task.value % depth
        block, stage = diagonal // stage_lag - block_lag, diagonal % stage_lag + block_lag * stage_lag
        with fn.if_then((block >= 0) & (block < block_count) & (stage < stage_count)):
            (stage_counters + stage * COUNTER_STRIDE).wait_until_at_least(block)
            with fn.if_else(stage > 0) as (if_later_stage, if_first_stage):
                with if_later_stage:
                    (stage_counters + (stage - 1) * COUNTER_STRIDE).wait_until_at_least(block + 1)
                with if_first_stage:
                    (stage_counters + (stage_count - 1) * COUNTER_STRIDE).wait_until_at_least(block + 1 - depth)
            for stage_index, step_functions in enumerate(stages):
                with fn.if_then(stage.eq(stage_index)):
                    emit_stage_loop(fn, step_functions, block * block_steps, block_steps)
            (stage_counters + stage * COUNTER_STRIDE).increment_atomically()
        task.value = task_counter.increment_atomically()
    fn.emit_return()
