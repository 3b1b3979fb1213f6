"""What the benchmarks' figures rest on."""

from benchmarks.checkpoints import Shape, write_checkpoint
from benchmarks.measure import run_searches


def test_a_replay_does_the_same_host_work_with_no_forward(engine, tmp_path):
    llm = engine(write_checkpoint(Shape(hidden=32, layers=2, heads=1, kv_heads=1, mlp=32), tmp_path))
    run = run_searches(llm, count=2, max_tokens=32)
    replayed = run_searches(llm, count=2, max_tokens=32, replay=run)
    assert replayed.reports == run.reports
    assert replayed.num_rows == run.num_rows > 0
    assert all(again is first for again, first in zip(replayed.results, run.results, strict=True))
