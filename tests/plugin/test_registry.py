import sys
import textwrap
from dataclasses import dataclass, make_dataclass

import pytest

from harness import Method, PluginError, UsageError, register
from harness.nn.binding import configure_method
from harness.plugin.layer_spec import LayerSpec
from harness.plugin.registry import Registry
from harness.training.protocol import Protocol
from tests.trainers import METHODS, REGISTRY, create_trainer, train_epoch

HOOKS = {"claim": "exact", "batches": lambda self, targets, rng: []}
SOURCE = """
from dataclasses import dataclass
from harness import Batch, Method, register

@register("{name}")
@dataclass
class Mine(Method):
    claim = "exact"

    def batches(self, targets, rng):
        yield Batch(targets, [self.exact.rows()] * self.hops)
"""


def kind(*fields, hooks=HOOKS):
    return make_dataclass("Mine", fields, bases=(Method,), namespace=hooks)


def names(methods):
    return {method.name for method in methods}


def test_the_default_methods_are_the_five_families_and_three_baselines():
    expected = (
        "mlp gcn graphsage fastgcn-uniform fastgcn-is vrgcn clustergcn-vanilla clustergcn sgc"
    )
    assert names(REGISTRY.select()) == {*expected.split(), "label-propagation"}
    assert names(REGISTRY.select(["all"])) == {*METHODS, "label-propagation"}


def test_text_class_and_instance_select_alike():
    sage = REGISTRY.methods["graphsage"]
    specs = ["graphsage: fanouts=3/2, replace=yes", sage(fanouts=[3, 2], replace=True), sage]
    assert REGISTRY.select(specs) == [sage(fanouts=(3, 2), replace=True)] * 2 + [sage()]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("grapsage", "did you mean 'graphsage'"),
        ("graphsage:fanout=3", "graphsage: .*did you mean 'fanouts'"),
        ("graphsage:fanouts=3,2", "write a list as"),
        ("graphsage:fanouts=3/2/1", "3 values for 2 layers"),
        ("sgc:k=1,k=2", "k is set twice"),
        ("vrgcn:estimator=cvd", "cannot take --layer"),
        ("graphsaint:sampler=walk,normalisation=exact", "needs sampler=node"),
        (kind(), "not a Method decorated"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(spec, message):
    with pytest.raises(UsageError, match=message):
        configure_method(REGISTRY.select([spec])[0], Protocol(layer="gcn"))


@pytest.mark.parametrize(
    ("arguments", "method", "rule"),
    [
        (("all",), kind(), "a name contains"),
        (("a:b",), kind(), "a name contains"),
        (("a", ["defualt"]), kind(), "did you mean 'default'"),
        (("a",), dataclass(type("Mine", (), HOOKS)), "subclass harness.Method"),
        (("a",), type("Mine", (kind(),), {}), "must be a dataclass"),
        (("a",), kind(hooks={"claim": "exact"}), "must define `batches`"),
        (("a",), kind(("seed", int, 0)), "belongs to Method"),
        (("a",), kind(("k", int)), "needs a default"),
        (("a",), kind(("k", int | str, 0)), "must be an int"),
    ],
)
def test_registering_checks_the_contract(arguments, method, rule):
    with pytest.raises(PluginError, match=rule):
        register(*arguments)(method)


def test_a_plugin_file_joins_the_defaults_and_trains(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE.format(name="mine"))
    registry = Registry([path, path])
    assert names(registry.select()) == names(REGISTRY.select()) | {"mine"}
    assert train_epoch(create_trainer(registry.select(["mine"])[0])) > 0


def test_classes_registered_in_a_loop_are_all_found(tmp_path):
    body = textwrap.indent(SOURCE.replace('"{name}"', "name"), "    ")
    (path := tmp_path / "loop.py").write_text(f"for name in 'a', 'b':{body}")
    assert {"a", "b"} <= Registry([path]).methods.keys()


@pytest.mark.parametrize("name", ["sample_batch", "can_precompute", "binding", "model"])
def test_a_setting_may_have_the_name_of_a_newer_member(name):
    def batches(self, targets, rng):
        yield self.expand(targets, lambda rows, hop: self.exact.rows(rows))

    method_class = register("named")(kind((name, int, 3), hooks=HOOKS | {"batches": batches}))
    assert train_epoch(create_trainer(method_class())) > 0


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_plugins_may_use_type_aliases_and_imports_for_type_checkers(tmp_path):
    (path := tmp_path / "modern.py").write_text("""
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal
from harness import Layer, Method, register
if TYPE_CHECKING:
    from torch import Tensor
    from harness import Hop, Partitioner
type Mode = Literal["a", "b"]
type Sizes = tuple[int, ...] | None

@register("modern")
@dataclass
class Modern(Method):
    mode: Mode = "a"
    other: Mode | None = None
    sizes: Sizes = None
    partitioner: Partitioner = "metis"
    cache: ClassVar[Tensor]
    claim = "exact"
    def sample_batch(self, targets: Tensor, rng): ...

@register("modern")
class ModernLayer(Layer):
    def __init__(self, in_width, out_width, mode: Mode = "a", scale=1.0): ...
    def forward(self, h: Tensor, hop: Hop) -> Tensor: ...
""")
    registry = Registry([path])
    (method,) = registry.select(["modern:mode=b,other=a,sizes=1/2,partitioner=random"])
    assert (method.mode, method.other, method.sizes) == ("b", "a", (1, 2))
    assert (
        LayerSpec.parse("modern:scale=2.5,mode=b", registry.layers).label
        == "modern:mode=b,scale=2.5"
    )
    with pytest.raises(UsageError, match="unknown mode 'c'"):
        registry.select(["modern:mode=c"])


@pytest.mark.parametrize(
    ("file", "source", "message"),
    [
        ("a.txt", "", "not a Python file"),
        ("a.py", "", "defines no method"),
        ("a.py", "\n1 / 0", r"ZeroDivisionError.*a\.py, line 2"),
        ("a.py", SOURCE.format(name="gcn"), "already has this name"),
    ],
)
def test_a_bad_plugin_file_gets_one_line(tmp_path, file, source, message):
    (tmp_path / file).write_text(source)
    with pytest.raises(UsageError, match=message):
        Registry([tmp_path / file])
