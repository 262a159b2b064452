"""Tracers, transforms and tensors without storage give correct results, and C++ kernels get only checked operands."""

import signal
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from bsdegen_fast import MLP, BSDEGen, MMDLoss, ModelConfig, fused_euler, fused_euler_step, fused_mmd, median_distance
from bsdegen_fast.backends.euler import HEAD, MATMUL, STEP

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")
CONFIG = ModelConfig(shape=(6,), d_x=4, d_w=3, time_steps=5, z_widths=(8,), horizon=0.731)
ALARM_DELAY = 0.02  # seconds


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second):
        return self.function(first, second)


MODULE_BUILDERS = {
    "mlp": lambda: MLP([4, 8, 8, 2]),
    "model": lambda: BSDEGen(CONFIG),
    "step": lambda: FunctionModule(lambda x, z: fused_euler_step(x, z[:, :, 0], z, x, 0.1)),
    "mmd": lambda: FunctionModule(lambda x, y: fused_mmd(x, y, "rbf", bandwidths=1.731, unbiased=True)),
    "median": lambda: FunctionModule(lambda x, y: fused_mmd(x, y, "laplace")),
    "loss": lambda: MMDLoss("imq", bandwidths=2, reference=torch.randn(9, 3)),
}
# Without the batch axis.
INPUT_SHAPES = {
    "mlp": [(4,)],
    "model": [(4,), (5, 3)],
    "step": [(3,), (2, 3)],
    "mmd": [(3,), (3,)],
    "median": [(3,), (3,)],
    "loss": [(3,)],
}


def build_module(name):
    return MODULE_BUILDERS[name]().eval()


def draw_inputs(name, batch):
    return tuple(torch.randn(batch, *shape) for shape in INPUT_SHAPES[name])


def list_outputs(result):
    return list(result) if isinstance(result, tuple) else [result]


def list_output_shapes(result):
    return [output.shape for output in list_outputs(result)]


def export_module(module, inputs, **options):
    dynamic_shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs)
    return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, **options).module()


TRACERS = {
    "export": export_module,
    "strict export": lambda module, inputs: export_module(module, inputs, strict=True),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
}


@pytest.mark.parametrize("name", MODULE_BUILDERS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_module_matches_eager_on_new_input(tracer, name):
    module = build_module(name)
    traced = TRACERS[tracer](module, draw_inputs(name, batch=7))
    batch = 7 if tracer == "make_fx" else 11  # make_fx specializes on the sizes
    inputs = draw_inputs(name, batch)
    torch.testing.assert_close(traced(*inputs), module(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_traced_model_matches_eager_on_new_input():
    """The legacy ONNX exporter uses this tracer."""
    model = build_module("model")
    traced = torch.jit._trace.trace(model, draw_inputs("model", batch=7))
    inputs = draw_inputs("model", batch=11)
    torch.testing.assert_close(traced(*inputs), model(*inputs))


def test_traced_mmd_rejects_mismatched_input():
    traced = make_fx(lambda x, y: fused_mmd(x, y, bandwidths=1))(torch.randn(5, 3), torch.randn(5, 3))
    with pytest.raises((RuntimeError, ValueError)):  # from a recorded torch operation, or from the registered operator
        traced(torch.randn(5, 300), torch.randn(5, 3))
    with pytest.raises(ValueError, match="does not fit"):
        torch.ops.bsdegen_fast.mmd_median_distance(torch.randn(1, 5, 300), torch.randn(1, 5, 3), None, "cpp")


@pytest.mark.parametrize("name", MODULE_BUILDERS)
def test_fake_and_meta_tensors_give_shapes_without_corrupting_caches(name):
    module = build_module(name)
    inputs = draw_inputs(name, batch=13)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake_result = module(*inputs)
    real_result = module(*inputs)
    meta_inputs = [tensor.to("meta") for tensor in inputs]
    meta_result = module.to("meta")(*meta_inputs)

    assert list_output_shapes(fake_result) == list_output_shapes(real_result)
    assert list_output_shapes(meta_result) == list_output_shapes(real_result)
    for output in list_outputs(real_result):
        assert type(output) is torch.Tensor
        assert output.isfinite().all()


def test_model_samples_after_failed_export():
    model = BSDEGen(CONFIG, generator=lambda t, x, y, z: y if y.sum() > 0 else -y)
    with pytest.raises(Exception, match="data-dependent"):
        torch.export.export(model, draw_inputs("model", batch=7))
    assert model.sample(4).isfinite().all()


@pytest.mark.parametrize("name", ["mlp", "model", "step", "mmd"])
def test_tensor_subclass_intercepts_every_operation(name):
    module = build_module(name)
    first_inputs = draw_inputs(name, batch=7)
    second_inputs = draw_inputs(name, batch=7)
    paired_inputs = map(TwoTensor, first_inputs, second_inputs)
    paired_output = list_outputs(module(*paired_inputs))[-1]
    expected = list_outputs(module(*second_inputs))[-1]
    torch.testing.assert_close(paired_output.b, expected)


@pytest.mark.parametrize("layer_index", [0, -1])
@pytest.mark.parametrize(
    "convert",
    [lambda weight: TwoTensor(weight, weight.clone()), lambda weight: torch._neg_view(-weight)],
    ids=["subclass", "negative view"],
)
def test_fused_euler_accepts_weight_without_plain_storage(convert, layer_index):
    net = MLP([4, 8, 6])
    x0 = torch.randn(5, 3)
    y0 = torch.randn(5, 2)
    dw = torch.randn(5, 4, 3)
    _, expected = fused_euler(x0, y0, net, dw)
    layer = net[layer_index]
    layer.weight = nn.Parameter(convert(layer.weight.detach()), requires_grad=False)
    with torch.no_grad():
        _, actual = fused_euler(x0, y0, net, dw)
    if isinstance(actual, TwoTensor):
        actual = actual.a
    torch.testing.assert_close(actual, expected)


def test_torch_func_gradient_matches_autograd():
    model = build_module("model")
    x0, dw = draw_inputs("model", batch=3)

    def compute_loss(x0):
        _, y = model(x0, dw)
        return y.sum()

    (expected,) = torch.autograd.grad(compute_loss(x0.requires_grad_()), x0)
    torch.testing.assert_close(torch.func.grad(compute_loss)(x0), expected)


@pytest.mark.parametrize(
    "convert",
    [lambda data: data.half(), lambda data: data[:1], lambda data: data[..., :0]],
    ids=["dtype", "shape", "empty"],
)
@pytest.mark.parametrize("name", ["2.weight", "0.bias"])
def test_backward_raises_after_parameter_data_is_replaced(name, convert):
    net = MLP([4, 64, 64])
    loss = net(torch.randn(3, 4)).sum()
    parameter = net.get_parameter(name)
    parameter.data = convert(parameter.data)
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        loss.backward()


UNREADABLE_CONVERSIONS = {
    "meta": lambda tensor: tensor.to("meta"),
    "float16": lambda tensor: tensor.half(),
    "transposed": lambda tensor: tensor.mT,
    "subclass": lambda tensor: TwoTensor(tensor, tensor.clone()),
    "negative view": lambda tensor: torch._neg_view(tensor),
    "zero tensor": lambda tensor: torch._efficientzerotensor(tensor.shape),
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
}


@pytest.mark.parametrize("name", UNREADABLE_CONVERSIONS)
def test_cpp_binding_rejects_unreadable_tensor(name):
    z = torch.ones(3, 2, 3)
    dw = UNREADABLE_CONVERSIONS[name](torch.ones(3, 3))
    with pytest.raises(TypeError, match=r"needs a plain torch\.float32 tensor"):
        STEP.get_module("cpp").forward(z, dw)


class AlarmError(Exception):
    pass


@contextmanager
def schedule_alarm(handler):
    previous_handler = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, ALARM_DELAY)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


# Each of these four calls takes minutes unless it is interrupted.
def run_long_mmd():
    rows = torch.randn(400_000, 2)
    fused_mmd(rows, rows, bandwidths=1)


def run_long_median():
    rows = torch.randn(400_000, 2)
    median_distance(rows, rows)


def run_long_matmul():
    element = torch.ones(1, 1)
    MATMUL.get_module("cpp").matmul(element.expand(500, 10**8), element.expand(10**8, 500))


def run_long_head():
    hidden = torch.ones(1000, 400, 16)
    row_weights = torch.ones(1000, 400)
    weight = torch.ones(2000, 256, 16)
    bias = torch.ones(2000, 256)
    HEAD.get_module("cpp").forward(hidden, row_weights, weight, bias, "full", False)


@pytest.mark.parametrize("run_long_kernel", [run_long_mmd, run_long_median, run_long_matmul, run_long_head])
def test_signal_handler_interrupts_running_kernel(run_long_kernel):
    def handle_alarm(signal_number, frame):
        is_inside_kernel = frame.f_code.co_name == "_poll_signals"
        if is_inside_kernel:
            raise AlarmError
        signal.setitimer(signal.ITIMER_REAL, ALARM_DELAY)

    # These two calls also build both C++ libraries before the timer starts.
    x, y = torch.randn(2, 9, 2)
    expected = fused_mmd(x, y)
    MLP([2, 2])(x)

    with pytest.raises(AlarmError), schedule_alarm(handle_alarm):
        run_long_kernel()
    assert fused_mmd(x, y) == expected
