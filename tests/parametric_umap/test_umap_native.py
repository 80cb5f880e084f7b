import copy

import numpy as np
import pytest
import torch
from umap_cases import one_thread  # noqa: F401

from batchline._native import umap as native
from batchline.umap._network import Mlp
from batchline.umap._settings import Optimizer
from batchline.umap._steps import EdgeLoss, NativeStepper, TorchStepper, layout_loss

needs_fma = pytest.mark.skipif(not native.Regression.available(), reason="needs AVX2 and FMA")
ADAM = Optimizer(0.01, (0.8, 0.95), 0.1)


def batches(widths, rows):
    rng = np.random.default_rng(0)
    return [tuple(rng.standard_normal((rows, widths[end]), np.float32) for end in (0, -1)) for _ in range(4)]


def trained(stepper, mlp, data):
    losses = [stepper.step(batch, ADAM.rate) for batch in data]
    stepper.publish()
    return losses, torch.nn.utils.parameters_to_vector(mlp.parameters()).detach().numpy()


def new_mlp(widths):
    mlp = Mlp(widths)
    mlp.draw(0)
    return mlp


@needs_fma
@pytest.mark.parametrize(("widths", "rows"), [((5, 2), 1), ((7, 20, 33, 3), 131), ((64, 96, 96, 17), 300)])
def test_the_first_native_steps_equal_pytorch_steps(widths, rows):
    ours, data = new_mlp(widths), batches(widths, rows)
    ours.input_gain.copy_(torch.linspace(0.5, 2, widths[0]))
    theirs = copy.deepcopy(ours)
    losses, weights = trained(NativeStepper(ours, ADAM), ours, data)
    expected_losses, expected = trained(TorchStepper(theirs, widths[-1], layout_loss, ADAM), theirs, data)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    np.testing.assert_allclose(weights, expected, atol=3e-4)


@needs_fma
def test_native_steps_do_not_depend_on_the_thread_count():
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        mlp = new_mlp((16, 32, 32, 2))
        results.append(trained(NativeStepper(mlp, ADAM), mlp, batches(mlp.widths, 700))[1])
    np.testing.assert_array_equal(*results)


@needs_fma
@pytest.mark.parametrize("width", [16, 48])
def test_steps_in_another_basis_are_plain_steps_on_inputs_in_that_basis(width):
    rng, team = np.random.default_rng(0), native.Team(1)
    bases = [np.eye(width + 1, dtype=np.float32) for _ in range(2)]
    bases[0][:width, :width] = np.linalg.qr(rng.standard_normal((width, width)))[0]
    bases[1] = -bases[0][::-1].copy()  # the same axes, so the moments must come through unchanged
    turned, plain = (native.Regression([width, width], 1) for _ in range(2))
    ours = 0.1 * rng.standard_normal((width + 1, width), np.float32)
    expected = bases[0] @ ours
    for step, (inputs, targets) in enumerate(batches((width, width), 50)):
        turned.set_basis(0, bases[step // 2])
        turned.step(ours.ravel(), inputs, targets, 0.01, 0.9, 0.99, 0.1, team)
        plain.step(expected.ravel(), inputs @ bases[0][:width, :width].T, targets, 0.01, 0.9, 0.99, 0.1, team)
    np.testing.assert_allclose(bases[0] @ ours, expected, atol=3e-4)
    with pytest.raises(ValueError, match="does not fit"):
        turned.set_basis(0, bases[0][1:].copy())


def ring(n):
    neighbors = (np.arange(n)[:, None] + [-1, 1]) % n
    return np.arange(0, 2 * n + 1, 2), neighbors.ravel().astype(np.int32), np.tile(np.float32([1, 0.5]), n)


@pytest.mark.parametrize("dims", [1, 2, 5])
def test_a_sweep_follows_the_gradient_of_the_attraction(dims):
    start = np.random.default_rng(0).standard_normal((37, dims), np.float32)
    points, (a, b) = start.copy(), (1.6, 0.9)
    native.sweep(points, *ring(37), a, b, 0, 1e-3, 0, native.Team(1))
    moving, fixed = torch.tensor(start, requires_grad=True), torch.tensor(start)
    for shift, weight in ((1, 1 / 1.5), (-1, 0.5 / 1.5)):
        (weight * (a * (moving - fixed.roll(shift, 0)).square().sum(1) ** b).log1p().sum()).backward()
    np.testing.assert_allclose((start - points) / 1e-3, moving.grad, atol=0.03)


@pytest.mark.parametrize("dims", [2, 3])
def test_a_sweep_does_not_depend_on_the_thread_count(dims):
    start = np.random.default_rng(0).standard_normal((13_001, dims), np.float32)
    alone, together = start.copy(), start.copy()
    native.sweep(alone, *ring(len(start)), 1.6, 0.9, 5, 1, 7, native.Team(1))
    native.sweep(together, *ring(len(start)), 1.6, 0.9, 5, 1, 7, native.Team(3))
    np.testing.assert_array_equal(alone, together)
    assert (alone != start).any(axis=1).all()


def test_indices_and_sizes_are_checked():
    points, team = np.zeros((4, 2), np.float32), native.Team(1)
    starts, neighbors, weights = ring(4)
    with pytest.raises(ValueError, match="not one of the points"):
        native.sweep(points, starts, neighbors + 1, weights, 1, 1, 1, 1, 0, team)
    with pytest.raises(ValueError, match="must rise"):
        native.sweep(points, starts[[0, 2, 1, 3, 4]], neighbors, weights, 1, 1, 1, 1, 0, team)
    with pytest.raises(ValueError, match="wrong shape"):
        native.compare(points, points, 0, np.zeros((4, 3), np.int64), points, 2, team)
    out = np.full((1, 3), -1, np.float32)
    native.compare(points[:1], points, 10, np.array([[9, 10, 14]]), out, 2, team)
    assert out.tolist() == [[-1, 0, -1]]


def test_the_edge_loss_is_the_cross_entropy_of_edges_and_of_other_edges_ends():
    points = 10 * np.random.default_rng(0).standard_normal((12, 3))

    def similarity(i, j):
        return 1 / (1 + 1.5 * np.linalg.norm(points[i] - points[6 + j % 6]) ** 1.8)

    expected = np.mean(
        [-np.log(similarity(i, i)) - 40 * sum(np.log(1 - similarity(i, i + k)) for k in (1, 2)) for i in range(6)]
    )
    assert EdgeLoss(1.5, 0.9, 2, 40)(torch.tensor(points)).item() == pytest.approx(expected, rel=1e-3)
