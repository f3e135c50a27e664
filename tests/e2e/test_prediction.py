"""Predicted times, the files of clusters, and `probe`."""

import json
import os

import pytest
from background import two_machines
from clusters import cluster_file
from harness import BINARY, each_rank
from llama import DP, TP, Llama

MODEL = Llama(layers=4, hidden=128, ffn=256, vocab=128, seq=64, batch=16)
TRAIN = ["--optimizer=adamw"]


def report(autopar, *flags, **fields):
    cluster = cluster_file(autopar, **fields)
    return autopar.explain(MODEL.write(autopar), *TRAIN, f"--cluster={cluster}", *flags)


def seconds(autopar, *flags, **fields):
    return report(autopar, *flags, **fields)["predicted"]["step_seconds"]


@pytest.mark.parametrize(
    ("rate", "figure"),
    [
        ("products_f32", "matmul_flops"),
        ("attention_f32", "attention_flops"),
        ("link", "received_bytes"),
    ],
)
def test_each_rate_prices_its_own_work(autopar, rate, figure):
    found = report(autopar, "--mesh=dp=2,tp=2", *DP, *TP, **{rate: 1e6})
    assert found["predicted"]["step_seconds"] == pytest.approx(
        found["ranks"][0][figure] / 1e6, rel=1e-3
    )


def test_every_launch_and_call_takes_the_least_time(autopar):
    found = report(autopar, "--micro-batches=4", launch_seconds=1)
    (rank,) = found["ranks"]
    calls = rank["launches"] + sum(rank["library_calls"].values())
    assert found["predicted"]["step_seconds"] == pytest.approx(calls)


def test_small_products_are_slower(autopar):
    curve = {"products_f32": [[1e5, 1e6], [1e8, 1e7]]}
    times = [seconds(autopar, f"--micro-batches={count}", **curve) for count in (1, 8)]
    assert times[1] == pytest.approx(2 * times[0], rel=0.05)


def test_only_a_group_that_leaves_its_node_meets_the_network(autopar):
    def time(ranks_per_node):
        fields = {"ranks_per_node": ranks_per_node, "network_bytes_per_second": 1e6}
        return seconds(autopar, "--mesh=dp=8", *DP, **fields)

    assert time(8) < 1e-9
    assert time(1) == pytest.approx(1.75 * MODEL.weight_bytes / 1e6, rel=1e-3)
    # Each rank on a node brings a port.
    assert time(4) == pytest.approx(time(1) / 4, rel=1e-3)


def test_a_gpu_hides_collectives_and_a_cpu_does_not(autopar):
    def exposed(target, **fields):
        flags = ["--mesh=dp=2", *DP, f"--target={target}"]
        found = report(autopar, *flags, products_f32=1e9, link=1e7, **fields)
        sent = found["ranks"][0]["received_bytes"] / 1e7
        return found["predicted"]["exposed_communication_seconds"] / sent

    assert exposed("cpu") == pytest.approx(1, rel=1e-3)
    assert exposed("cuda") < 0.4
    assert exposed("cuda", contention=0.3) > exposed("cuda") + 0.15


def test_utilisation_counts_no_recomputed_work(autopar):
    rates = {"products_f32": 1e9, "peak_flops_f32": 2e9}
    plain, again = (report(autopar, *more, **rates) for more in ([], ["--recompute=*.layers.*"]))
    flops = plain["ranks"][0]["matmul_flops"]
    attention = 6 * MODEL.layers * MODEL.batch * MODEL.seq**2 * MODEL.hidden
    assert plain["predicted"]["mfu"] == pytest.approx((1 + attention / flops) / 2, rel=0.01)
    slower = again["ranks"][0]["matmul_flops"] / flops
    assert slower > 1.2
    assert again["predicted"]["mfu"] == pytest.approx(plain["predicted"]["mfu"] / slower)


def test_it_fits_only_beside_the_libraries_memory(autopar):
    peak = report(autopar)["ranks"][0]["peak_bytes"]
    fits = [
        report(autopar, memory_bytes=peak + 100, reserved_bytes=reserved)["predicted"]["fits"]
        for reserved in (100, 101)
    ]
    assert fits == [True, False]


def test_presets_are_in_order_and_always_called_predictions(autopar):
    flags = [Llama(2, 4096, 14336, 32, 8, 32000, 4096, 1).write(autopar), *TRAIN, "--amp=bf16"]
    times = [
        autopar.explain(*flags, f"--cluster={name}")["predicted"]["step_seconds"]
        for name in ("b200", "h200", "h100", "a100", "cpu")
    ]
    assert times == sorted(set(times))
    assert "predicted" not in autopar.explain(*flags)
    text, _ = autopar.succeed("explain", *flags, "--cluster=a100", "--html=page.html")
    assert "A prediction for the cluster 'a100'" in text
    assert "A prediction for the cluster" in (autopar.folder / "page.html").read_text()


def test_a_stored_plan_is_predicted_for_any_cluster(autopar):
    flags = [MODEL.write(autopar), *TRAIN, "--mesh=dp=2", *DP]
    autopar.succeed("compile", *flags, "--cluster=h100", "-o", "step.plan")
    stored = autopar.explain(autopar.folder / "step.plan", "--cluster=a100")
    assert stored["predicted"] == autopar.explain(*flags, "--cluster=a100")["predicted"]


def test_the_reported_strategy_gives_the_plan_again(autopar):
    program = MODEL.write(autopar)
    flags = ["--mesh=dp=2,tp=2", *DP, *TP, "--zero=3", "--keep-gathered", "--recompute-cheap"]
    first = autopar.explain(program, *TRAIN, *flags, "--recompute=*.0", "--recompute=*.2")
    assert autopar.explain(program, *first["strategy"])["ranks"] == first["ranks"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"base": "h100",\n "link": }', "cluster.json:2:10: "),
        ('{"base": "h100", "link": 1, "link": 2}', "duplicate object key"),
        ("[]", "expected an object of fields"),
        ("{}", "'ranks_per_node' is missing"),
        ('{"base": "h101"}', "did you mean 'h100'"),
        ('{"base": "h100", "memory_byte": 1}', "did you mean 'memory_bytes'"),
        ('{"base": "h100", "memory_bytes": "80GB"}', "'memory_bytes': expected a number"),
        ('{"base": "h100", "memory_bytes": 80}', "'reserved_bytes' leaves nothing"),
        ('{"base": "h100", "ranks_per_node": 2.5}', "'ranks_per_node': expected a whole number"),
        ('{"base": "h100", "contention": 2}', "'contention': expected a number from 0 to 1"),
        ('{"base": "h100", "link": 0}', "'link': expected a number from 1"),
        ('{"base": "h100", "link": [[8, 1], [4, 1]]}', "'link': point 1: its size is not above"),
    ],
)
def test_a_wrong_file_gets_the_field_and_the_cause(autopar, text, cause):
    cluster = autopar.write(text, "cluster.json")
    assert cause in autopar.refuse("explain", MODEL.write(autopar), "--cluster", cluster)


def test_a_wrong_name_gets_the_nearest(autopar):
    message = autopar.refuse("explain", MODEL.write(autopar), "--cluster=H100", status=2)
    assert "did you mean 'h100'" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_another_editor_reads_the_same(autopar, encoding):
    cluster = cluster_file(autopar, products_f32=1e9)
    flags = [MODEL.write(autopar), f"--cluster={cluster}"]
    clean = autopar.explain(*flags)["predicted"]
    cluster.write_text(cluster.read_text().replace(", ", ",\r\n"), encoding=encoding)
    assert autopar.explain(*flags)["predicted"] == clean


def test_probe_writes_a_cluster_that_explain_takes(autopar):
    _, notes = autopar.succeed("probe", "--ranks=2", "-o", "here.json")
    assert "cannot measure a network" in notes
    found = json.loads((autopar.folder / "here.json").read_text())
    assert found["ranks_per_node"] == 2
    assert [size for size, _ in found["link"]][:2] == pytest.approx([2048, 16384], rel=1e-3)
    assert found["products_f32"][0][0] == pytest.approx(4 * 64**3, rel=1e-3)
    flags = [*TRAIN, "--mesh=dp=2", *DP, "--cluster=here.json"]
    assert autopar.explain(MODEL.write(autopar), *flags)["predicted"]["step_seconds"] > 0


def test_probe_refuses_before_it_measures(autopar):
    assert "probe needs -o" in autopar.refuse("probe", status=2)
    assert "takes no program" in autopar.refuse("probe", BINARY, "-o", "x", status=2)
    assert "missing/here.json" in autopar.refuse("probe", "-o", "missing/here.json")


@pytest.mark.skipif(os.environ.get("AUTOPAR_TEST_MPI") == "false", reason="this build has no MPI")
def test_probe_and_auto_take_the_ranks_of_two_machines(autopar):
    autopar.launcher = two_machines()
    _, notes = autopar.succeed("probe", "-o", "here.json")
    assert "cannot measure a link inside a node" in notes
    found = json.loads((autopar.folder / "here.json").read_text())
    assert found["ranks_per_node"] == 1
    assert (found["network_seconds"], found["network_bytes_per_second"]) != (50e-6, 1e9)
    flags = [*TRAIN, "--auto", "--cluster=here.json", "--check", "--json"]
    out, _ = autopar.succeed("run", MODEL.write(autopar), *flags)
    assert each_rank(json.loads(out), "rank") == [0, 1]


def test_no_checkpoint_and_no_cluster_is_written_over(autopar):
    cluster = cluster_file(autopar).rename(autopar.folder / os.fsdecode(b"caf\xe9.json"))
    flags = ["run", Llama().write(autopar), *TRAIN, f"--cluster={cluster}"]
    assert "replace the cluster's file" in autopar.refuse(*flags, "--report", cluster, status=2)
    out, _ = autopar.succeed(*flags, "--checkpoint=state", "--json")
    assert "predicted" in json.loads(out)
    (index,) = (autopar.folder / "state").glob("*.json")
    assert "a file of a checkpoint" in autopar.refuse("probe", "-o", index, status=2)
