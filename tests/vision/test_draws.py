"""The random parameters, read back from the results, follow the distributions that torchvision documents."""

import collections
import itertools

import numpy as np
import pytest
from scipy import stats

from batchline import vision as v2
from batchline._context.running import keyed
from batchline._native import image as native
from batchline._transforms.image_plan import ImagePlan
from batchline.vision._policies import OPERATIONS, _Policy

PLACES = np.dstack([*np.indices((12, 20), np.uint8) + 1, np.ones((12, 20), np.uint8)])  # a pixel is (y + 1, x + 1, 1)


def results(step, sample=PLACES, count=1500):
    with keyed(0):
        return [step(sample) for _ in range(count)]


def assert_shares(values, expected):
    """`expected` is the values' weights, or a list of equally likely ones."""
    weights, counts = collections.Counter(expected), collections.Counter(values)
    assert counts.keys() <= weights.keys()
    scale = counts.total() / weights.total()
    assert stats.chisquare([counts[value] for value in weights], [w * scale for w in weights.values()]).pvalue > 1e-3


def assert_uniform(values, least, most):
    assert stats.kstest(values, stats.uniform(least, most - least).cdf).pvalue > 1e-3


@pytest.fixture
def changes(monkeypatch):
    """The operations on colours that steps ask for."""
    found = []
    monkeypatch.setattr(ImagePlan, "change", lambda _, *op: found.append(op))
    return found


@pytest.mark.parametrize(
    ("step", "chance"),
    [
        (v2.RandomHorizontalFlip(), 0.5),
        (v2.RandomVerticalFlip(0.2), 0.2),
        (v2.RandomGrayscale(), 0.1),
        (v2.RandomSolarize(0), 0.5),
        (v2.RandomErasing(), 0.5),
        (v2.RandomApply([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)], 0.8), 0.8),
        (v2.RandomChoice([v2.RandomHorizontalFlip(1), v2.RandomHorizontalFlip(0)], [3, 1]), 0.75),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_step_is_taken_with_its_probability(step, chance):
    assert_shares([np.array_equal(found, PLACES) for found in results(step)], {False: chance, True: 1 - chance})


def test_steps_draw_independently():
    chain = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.RandomCrop((12, 19))])
    corners = [tuple(found[0, 0, :2]) for found in results(chain)]
    assert_shares(corners, itertools.product([1, 12], [1, 2, 19, 20]))


def test_a_crop_lies_anywhere_in_the_padded_image():
    crops = results(v2.RandomCrop((14, 20), padding=(1, 0, 3, 0), pad_if_needed=True))
    assert_shares([tuple(found[5, 5, :2]) for found in crops], itertools.product([4, 5, 6], [5, 6, 7, 8, 9]))


def test_jitter_has_uniform_factors_in_any_order(changes):
    results(v2.ColorJitter(1.5, 0.4, (0.1, 0.3), 0.2))
    codes, amounts = np.array(changes).T
    ranges = {native.BRIGHTNESS: (0, 2.5), native.CONTRAST: (0.6, 1.4), native.SATURATE: (0.1, 0.3)}
    for code, limits in (ranges := ranges | {native.HUE: (-0.2, 0.2)}).items():
        assert_uniform(amounts[codes == code], *limits)
    assert_shares(map(tuple, codes.reshape(-1, 4)), itertools.permutations(ranges))


def test_blur_has_a_uniform_sigma(changes):
    results(v2.GaussianBlur(3))
    assert_uniform([op[-1] for op in changes], 0.1, 2)


def test_an_erased_box_is_uniform_in_area_log_ratio_and_place():
    boxes = []
    for found in results(v2.RandomErasing(1, (0.1, 0.3), (0.5, 2)), np.ones((200, 200), np.uint8), 600):
        rows, columns = (np.flatnonzero(found.min(axis) == 0) for axis in (1, 0))
        boxes.append((rows[0], columns[0], len(rows), len(columns)))
    top, left, height, width = np.array(boxes).T
    assert_uniform(height * width / 200**2, 0.1, 0.3)
    assert_uniform(np.log2(height / width), -1, 1)
    assert_uniform((top + 0.5) / (201 - height), 0, 1)
    assert_uniform((left + 0.5) / (201 - width), 0, 1)


def signed(*amounts):
    return [*amounts, *(-amount for amount in amounts)]


@pytest.mark.parametrize(
    ("policy", "shear", "across", "down", "degrees", "factor", "bits", "threshold"),
    [
        (
            v2.TrivialAugmentWide(3),
            *[signed(0, most / 2, most) for most in (0.99, 32, 32, 135, 0.99)],
            [8, 5, 2],
            [1, 0.5, 0],
        ),
        (v2.RandAugment(), *[signed(most * 0.3) for most in (0.3, 3000 / 331, 1800 / 331, 30, 0.9)], [7], [0.7]),
    ],
    ids=["TrivialAugmentWide", "RandAugment"],
)
def test_a_policy_picks_evenly(monkeypatch, policy, shear, across, down, degrees, factor, bits, threshold):
    picked = []
    monkeypatch.setattr(_Policy, "_operate", lambda _, plan, name, amount: picked.append((name, round(amount, 3))))
    results(policy, count=3000)
    assert len(picked) == 3000 * (2 if isinstance(policy, v2.RandAugment) else 1)
    amounts = dict(
        zip(OPERATIONS[1:12], [shear, shear, across, down, degrees, *[factor] * 4, bits, threshold], strict=True)
    )
    expected = collections.Counter({name: 1 for name in OPERATIONS if name not in amounts})
    for name, listed in amounts.items():
        for amount in listed:
            expected[name, round(amount, 3)] += 1 / len(listed)
    assert_shares([pick if pick[0] in amounts else pick[0] for pick in picked], expected)


def test_mixup_has_a_share_from_the_beta_distribution():
    batches = results(v2.MixUp(alpha=2, num_classes=2), (np.stack([PLACES] * 2), np.arange(2)))
    assert stats.kstest([labels[0, 0] for _, labels in batches], stats.beta(2, 2).cdf).pvalue > 1e-3


def test_cutmix_has_a_box_around_any_pixel_with_an_area_from_the_beta_distribution():
    batches = results(v2.CutMix(alpha=2, num_classes=2), (np.zeros((2, 60, 80, 1), np.uint8), np.arange(2)))
    random, area = np.random.default_rng(0), 1
    half = np.sqrt(random.beta(2, 2, 20000)) / 2
    for side in (60, 80):
        middle, reach = random.integers(side, size=20000), (half * side).astype(int)
        area = area * (np.minimum(middle + reach, side) - np.maximum(middle - reach, 0))
    assert stats.ks_2samp([round(labels[0, 1] * 4800) for _, labels in batches], area).pvalue > 1e-3
