import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxroll import Transition, logs, monitor


def streamed(program):
    rows = []
    with logs.Logger(None, outputs=[lambda row, step: rows.append((step, row))]) as logger:
        program(logger)
    return rows


def count_up(logger, x, offset=0):
    def body(x, step):
        logs.stream(logger, {"x": x, "note": "text"}, step + offset, every=2)
        return x + 1, None

    return jax.lax.scan(body, x, jnp.arange(4))[0]


def test_every_kth_step_of_a_jitted_scan():
    rows = streamed(lambda logger: jax.jit(lambda x: count_up(logger, x))(10))
    assert rows == [(0, {"note": "text", "x": 10}), (2, {"note": "text", "x": 12})]


def test_vmap_tags_runs_and_keeps_each_ones_schedule():
    def program(logger):
        jax.jit(jax.vmap(lambda x, i: count_up(logger, x, i)))(jnp.array([10, 20]), jnp.arange(2))

    rows = [(row["run"], step, row["x"]) for step, row in streamed(program)]
    assert rows == [(0, 0, 10), (1, 2, 21), (0, 2, 12), (1, 4, 23)]


def test_nested_vmaps_number_runs_in_row_major_order():
    def program(logger):
        send = jax.vmap(jax.vmap(lambda x: logs.stream(logger, {"x": x}, 0, when=x != 4)))
        send(jnp.arange(6).reshape(2, 3))

    assert [row for _, row in streamed(program)] == [{"run": i, "x": i} for i in (0, 1, 2, 3, 5)]


def test_under_grad_with_a_count_for_step():
    def program(logger):
        def loss(x):
            logs.stream(logger, {"x": x}, monitor.summary(monitor.init())["steps"], run=7)
            return x**2

        assert jax.jit(jax.grad(loss))(3.0) == 6

    assert streamed(program) == [(0, {"run": 7, "x": 3.0})]


def test_only_valid_records_reach_each_seeds_file(tmp_path):
    def body(mon, done):
        step = Transition(0.0, 0, 1.0, done, False, 0.0)
        mon, records = monitor.drain(monitor.add(mon, step))
        logs.stream(writer, records)
        return mon, None

    dones = np.array([[0, 1, 0, 0, 1], [1, 0, 0, 1, 0]], bool)
    with logs.MonitorWriter(tmp_path, num_runs=2) as writer:
        jax.jit(jax.vmap(lambda d: jax.lax.scan(body, monitor.init(capacity=4), d)))(dones)
    assert [run["r"].tolist() for run in logs.load_runs(tmp_path).values()] == [[2, 3], [1, 3]]


def test_bad_calls_fail_at_trace_time(tmp_path, records_of):
    with logs.Logger(None, outputs=[]) as logger, logs.MonitorWriter(tmp_path) as writer:
        with pytest.raises(ValueError, match="lose episodes"):
            logs.stream(writer, records_of([1.0, 2.0]), 0, every=2)
        with pytest.raises(TypeError, match="MonitorWriter with dict"):
            logs.stream(writer, {"a": 1}, 0)
        with pytest.raises(TypeError, match="step must be one integer"):
            logs.stream(logger, {"a": 1})
        with pytest.raises(ValueError, match="every"):
            logs.stream(logger, {"a": 1}, 0, every=0)


def test_host_numbers_keep_all_their_bits():
    def program(logger):
        metrics = {"x": np.int64(2**33 + 1), "y": 0.1 + 0.2}
        jax.jit(lambda: logs.stream(logger, metrics, np.int64(2**32 + 5), every=3))()

    assert streamed(program) == [(2**32 + 5, {"x": 2**33 + 1, "y": 0.1 + 0.2})]


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_write_what_they_share_once(check_vma):
    def program(logger):
        def shard(x):
            logs.stream(logger, {"x": jax.lax.psum(x[0], "d")}, 0, ordered=False)
            logs.stream(logger, {"x": x[0]}, 1, ordered=False)
            return x

        mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
        specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d")}
        run = jax.jit(jax.shard_map(shard, mesh=mesh, check_vma=check_vma, **specs))
        run(jnp.arange(4)).block_until_ready()

    rows = sorted((step, row["x"]) for step, row in streamed(program))
    assert rows == [(0, 6)] * (1 if check_vma else 4) + [(1, i) for i in range(4)]
