import numpy as np
import pytest

from vmfl.data.partitions import (
    ClientIndex,
    Dirichlet,
    Iid,
    Labels,
    Lda,
    PowerLaw,
    Quantity,
    Replacement,
    Shards,
    Similarity,
)
from vmfl.utils.errors import VmflError

LABELS = np.arange(60_000) % 10


def divide(partition, clients, labels=LABELS):
    index = partition.divide(labels, None, clients, np.random.default_rng(0))
    assert len(index.sizes) == clients and index.sizes.sum() == len(index.samples)
    return index


def top_share(index):
    counts = index.label_counts(LABELS)
    return (counts.max(1) / counts.sum(1)).mean()


@pytest.mark.parametrize("clients", [1, 7, 1000])
@pytest.mark.parametrize(
    "partition",
    [
        Iid(),
        Shards(),
        Similarity(share=0.33),
        Quantity(min_size=40),
        Lda(alpha=1e-9),
        Lda(alpha=1),
        *(Dirichlet(alpha=a, min_size=40) for a in (0.001, 0.1, 10_000)),
    ],
    ids=repr,
)
def test_each_sample_is_used_once(partition, clients):
    index = divide(partition, clients)
    assert (np.sort(index.samples) == np.arange(len(LABELS))).all()
    assert index.sizes.min() >= 40


def test_an_impossible_minimum_is_refused_by_name():
    with pytest.raises(VmflError, match="min_size is 61"):
        divide(Dirichlet(min_size=61), 1000)


def test_alpha_sets_the_skew():
    counts = divide(Dirichlet(alpha=100), 10).label_counts(LABELS)
    assert np.abs(counts / counts.sum(1, keepdims=True) - 0.1).max() < 0.05
    assert top_share(divide(Dirichlet(alpha=0.001, min_size=40), 1000)) > 0.95
    assert top_share(divide(Lda(alpha=0.001), 100)) > 0.9 and top_share(divide(Lda(alpha=1000), 100)) < 0.15


def test_lda_gives_equal_sizes_for_any_number_of_clients():
    assert set(divide(Lda(alpha=0.1), 7).sizes) == {8571, 8572}


def test_shards_give_two_classes_at_most():
    assert (divide(Shards(), 100).label_counts(LABELS) > 0).sum(1).max() == 2


@pytest.mark.parametrize("clients", [3, 1003, 20_000])
def test_power_law_gives_two_neighbouring_classes(clients):
    index = divide(PowerLaw(), clients)
    held = index.label_counts(LABELS) > 0
    assert all(set(np.flatnonzero(held[k])) == {k % 10, (k + 1) % 10} for k in range(clients))
    assert len(set(index.samples.tolist())) == len(index.samples)
    if clients == 1003:
        assert index.sizes.min() >= 10 and index.sizes.max() > 20 * np.median(index.sizes)


def test_replacement_feeds_more_clients_than_there_are_samples():
    index = divide(Replacement(size=20, sigma=0.5, alpha=0.01), 70_000)
    assert index.sizes.mean() == pytest.approx(20, rel=0.02) and top_share(index) > 0.9
    assert top_share(divide(Replacement(size=500), 100)) < 0.15


def test_a_hold_out_is_the_end_of_each_clients_samples():
    kept, held = ClientIndex(np.arange(19), np.array([10, 0, 4, 5])).split(0.2)
    assert (kept.sizes.tolist(), held.sizes.tolist(), held.samples.tolist()) == ([8, 0, 4, 4], [2, 0, 0, 1], [8, 9, 18])


def test_quantity_skews_the_sizes_as_a_dirichlet_does_and_not_the_labels():
    index = divide(Quantity(alpha=2, min_size=0), 1000)
    assert index.sizes.std() / index.sizes.mean() == pytest.approx(2**-0.5, rel=0.1)
    assert top_share(divide(Quantity(min_size=1000), 10)) < 0.13


@pytest.mark.parametrize(("k", "clients"), [(1, 10), (2, 7), (3, 100), (10, 3)])
def test_k_labels_are_shared_equally_among_their_holders(k, clients):
    index = divide(Labels(k=k), clients)
    counts = index.label_counts(LABELS)
    assert ((counts > 0).sum(1) == k).all() and all(counts[client, client % 10] for client in range(clients))
    assert all(np.ptp(own[own > 0]) <= 1 and own.sum() == 6000 for own in counts.T if own.any())
    assert len(set(index.samples.tolist())) == len(index.samples)


def test_k_labels_that_the_data_cannot_give():
    with pytest.raises(VmflError, match="k is 11, but the number of classes is 10"):
        divide(Labels(k=11), 5)
    with pytest.raises(VmflError, match="a class of 1 samples cannot feed its 2 clients"):
        divide(Labels(k=1), 4, np.array([0] * 20 + [1]))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_similarity_mixes_sorted_and_random_samples(share):
    assert top_share(divide(Similarity(share=share), 10)) == pytest.approx(1 - share + share / 10, abs=0.02)


def test_clients_beyond_the_parts_repeat_them():
    samples = divide(Similarity(share=0, parts=10), 14).samples.reshape(14, -1)
    assert np.array_equal(np.sort(samples[:10], None), np.arange(len(LABELS)))
    assert np.array_equal(samples[10:], samples[:4])
    with pytest.raises(VmflError, match="parts is 10, but there are only 9 clients"):
        divide(Similarity(parts=10), 9)


@pytest.mark.parametrize("seed", range(3))
def test_test_samples_are_divided_like_the_training_samples(seed):
    """Class 0 is shared 3 : 1 : 0, class 1 is the last client's, and class 2 goes by the sizes 3 : 1 : 4."""
    training, labels = ClientIndex(np.arange(8), np.array([3, 1, 4])), np.array([0, 0, 0, 0, 1, 1, 1, 1])
    test_labels = np.repeat([0, 1, 2], [8, 5, 16])
    found = training.alike(labels, test_labels, np.random.default_rng(seed))
    assert found.label_counts(test_labels).tolist() == [[6, 0, 6], [2, 0, 2], [0, 5, 8]]
    assert sorted(found.samples) == [*range(29)]
