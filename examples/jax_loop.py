"""A jitted training loop on batches that arrive as JAX arrays.

python examples/jax_loop.py
"""

import jax
import jax.numpy as jnp
import numpy as np

import batchline as bl


def loss_of(weights, x, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ weights), y[:, None], axis=1).mean()


@jax.jit
def update(weights, x, y):
    loss, gradient = jax.value_and_grad(loss_of)(weights, x, y)
    return weights - 0.5 * gradient, loss


def main(num_workers=2):
    inputs = np.random.default_rng(0).standard_normal((1000, 16), np.float32)
    # drop_last keeps every batch one shape, so `update` is compiled once.
    loader = bl.DataLoader(
        (inputs, inputs[:, :4].argmax(1)),
        32,
        shuffle=True,
        drop_last=True,
        seed=0,
        num_workers=num_workers,
        output="jax",
    )
    weights, losses = jnp.zeros((16, 4)), []
    for epoch in range(3):
        for x, y in loader:
            weights, loss = update(weights, x, y)
            losses.append(loss)
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
