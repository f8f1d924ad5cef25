"""Ways to divide a data set among clients."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pydantic import Field

from vmfl.utils import ragged
from vmfl.utils.choices import Choice, named
from vmfl.utils.errors import VmflError

Random = np.random.Generator
_BLOCK = 2**16  # clients drawn at once, which bounds the temporary arrays


@dataclass(frozen=True)
class ClientIndex:
    """Each client's samples, as a range of one index array."""

    samples: np.ndarray
    sizes: np.ndarray  # [clients]

    @cached_property
    def first(self) -> np.ndarray:
        return ragged.starts(self.sizes)

    @classmethod
    def of(cls, owners: np.ndarray, clients: int, random: Random) -> "ClientIndex":
        """From each sample's owner, or -1 for none. A client's samples come in random order."""
        order = random.permutation(np.flatnonzero(owners >= 0))
        return cls(order[np.argsort(owners[order], kind="stable")], np.bincount(owners[order], minlength=clients))

    def split(self, share: float) -> tuple["ClientIndex", "ClientIndex"]:
        """What remains, and the last `share` of each client's samples, rounded down."""
        held = (self.sizes * share + 1e-9).astype(np.int64)
        kept = self.sizes - held
        training = ClientIndex(self.samples[ragged.ranges(self.first, kept)], kept)
        return training, ClientIndex(self.samples[ragged.ranges(self.first + kept, held)], held)

    def label_counts(self, labels: np.ndarray, clients: int | None = None, classes: int | None = None) -> np.ndarray:
        """[clients, classes], of the first so many clients."""
        sizes, classes, counts = self.sizes[:clients], classes or int(labels.max()) + 1, []
        for begin in range(0, len(sizes), _BLOCK):
            block = sizes[begin : begin + _BLOCK]
            own = labels[self.samples[self.first[begin] : self.first[begin] + block.sum()]]
            cells = np.repeat(np.arange(len(block)) * classes, block) + own
            counts.append(np.bincount(cells, minlength=len(block) * classes).reshape(-1, classes))
        return np.concatenate(counts)

    def alike(self, labels: np.ndarray, other_labels: np.ndarray, random: Random) -> "ClientIndex":
        """Divide other samples among the same clients: each gets the share of each class that it has of these.

        A class that no client has is divided by the clients' sizes.
        """
        counts = self.label_counts(labels, classes=int(max(labels.max(), other_labels.max())) + 1)
        owners = np.empty(len(other_labels), np.int64)
        for label in np.unique(other_labels):
            samples = random.permutation(np.flatnonzero(other_labels == label))
            ends = np.cumsum(counts[:, label] if counts[:, label].any() else self.sizes)
            evenly_apart = (np.arange(len(samples)) + random.random()) * ends[-1] / len(samples)
            owners[samples] = np.searchsorted(ends[:-1], evenly_apart, side="right")
        return ClientIndex.of(owners, len(self.sizes), random)


class Partition(Choice):
    seed: int | None = Field(None, ge=0)  # pins the partition whatever the run's seed

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        """`labels` are class indices, all 0 where the targets are not classes."""
        raise NotImplementedError

    def _require(self, needed: int, labels: np.ndarray, clients: int) -> None:
        if needed * clients > len(labels):
            setting = f" (min_size is {needed})" if getattr(self, "min_size", 1) > 1 else ""
            raise VmflError(
                f"partition {self.name}: {len(labels):,} samples cannot give {clients:,} clients {needed} each"
                f"{setting}; for more clients than the data can feed, use the partition `replacement`"
            )


class Iid(Partition):
    """Equal parts of the shuffled data."""

    name = "iid"

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        self._require(1, labels, clients)
        return ClientIndex(random.permutation(len(labels)), _equal_parts(len(labels), clients))


class Dirichlet(Partition):
    """Each class is shared out by a Dirichlet draw, so clients differ in labels and in size."""

    name = "dirichlet"
    alpha: float = Field(0.5, gt=0)
    min_size: int = Field(1, ge=0)
    balance: bool = True  # a client that holds more than the mean gets no further classes

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        self._require(self.min_size, labels, clients)
        owners, sizes = np.empty(len(labels), np.int64), np.zeros(clients, np.int64)
        for members in _classes(labels, random):
            log_shares = _log_gamma(self.alpha, clients, random)
            if self.balance:
                log_shares[sizes > len(labels) / clients] = -np.inf
            counts = _apportion(len(members), np.exp(log_shares - log_shares.max()), random)
            owners[members] = ragged.owners(counts)
            sizes += counts
        # Redrawing until every client has enough may never end. Instead the short ones take what they lack from the
        # others' surplus, in whole stretches so that they stay as skewed as the rest.
        lacking = np.maximum(self.min_size - sizes, 0)
        if lacking.any():
            spare = random.multivariate_hypergeometric(np.maximum(sizes - self.min_size, 0), lacking.sum())
            index = ClientIndex.of(owners, clients, random)
            moved = index.samples[ragged.ranges(index.first, spare)]
            owners[moved[np.argsort(labels[moved], kind="stable")]] = ragged.owners(lacking)
        return ClientIndex.of(owners, clients, random)


class Lda(Partition):
    """Equal sizes, with each client's label shares drawn from a Dirichlet (Hsu et al., 2019)."""

    name = "lda"
    alpha: float = Field(0.1, gt=0)

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        """Clients are filled in order, so late ones take what is left."""
        self._require(1, labels, clients)
        members = _classes(labels, random)
        left = np.array([len(own) for own in members])
        shares = _dirichlet(self.alpha, (clients, len(members)), random) + 1e-5
        wanted, counts = _equal_parts(len(labels), clients), np.zeros(shares.shape, np.int64)
        first = 0
        while first < clients:  # a pass for each class that runs out
            open_shares = shares[first:] * (left > 0)
            drawn = random.multinomial(wanted[first:], open_shares / open_shares.sum(1, keepdims=True))
            taken = np.minimum(drawn.cumsum(0), left)
            stop = int((taken == drawn.cumsum(0)).all(1).sum()) + 1  # up to the first client that a class fails
            got = np.diff(taken[:stop], axis=0, prepend=0)
            counts[first : first + stop] += got
            wanted[first : first + stop] -= got.sum(1)
            left -= got.sum(0)
            first += stop - 1
        owners = np.empty(len(labels), np.int64)
        for own, column in zip(members, counts.T, strict=True):
            owners[own] = ragged.owners(column)
        return ClientIndex.of(owners, clients, random)


class Shards(Partition):
    """The data sorted by label and cut into shards, a few for each client (McMahan et al., 2017)."""

    name = "shards"
    per_client: int = Field(2, ge=1)

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        self._require(self.per_client, labels, clients)
        shards = clients * self.per_client
        owners = np.empty(len(labels), np.int64)
        dealt = np.repeat(random.permutation(shards) % clients, _equal_parts(len(labels), shards))
        owners[np.concatenate(_classes(labels, random))] = dealt
        return ClientIndex.of(owners, clients, random)


class PowerLaw(Partition):
    """Two classes for each client, in very uneven amounts (the FedProx baseline's; the law is log-normal)."""

    name = "power-law"
    sigma: float = Field(2, ge=0, le=20)
    min_per_class: int = Field(5, ge=0)  # or as many as a class can give all its holders

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        self._require(2, labels, clients)
        members, owners = _classes(labels, random), np.full(len(labels), -1)
        for label, own in enumerate(members):
            holders = np.flatnonzero((label - np.arange(clients)) % len(members) < 2)
            if len(holders):
                least = min(self.min_per_class, len(own) // len(holders))
                weights = random.lognormal(0, self.sigma, len(holders))
                counts = least + (weights / weights.sum() * (len(own) - least * len(holders))).astype(np.int64)
                owners[own[: counts.sum()]] = np.repeat(holders, counts)
        return ClientIndex.of(owners, clients, random)


class Quantity(Partition):
    """The shuffled data in amounts drawn from a Dirichlet, so clients differ only in size (NIID-Bench's)."""

    name = "quantity"
    alpha: float = Field(0.5, gt=0)
    min_size: int = Field(1, ge=0)  # each client gets so many, and a share of the rest

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        self._require(self.min_size, labels, clients)
        shares = _dirichlet(self.alpha, (1, clients), random)[0]
        sizes = self.min_size + _apportion(len(labels) - self.min_size * clients, shares, random)
        return ClientIndex(random.permutation(len(labels)), sizes)


class Labels(Partition):
    """Each client has k classes, and each class is shared equally among those that have it (NIID-Bench's)."""

    name = "labels"
    k: int = Field(2, ge=1)

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        members, owners = _classes(labels, random), np.full(len(labels), -1)
        if self.k > len(members):
            raise VmflError(f"partition labels: k is {self.k}, but the number of classes is {len(members)}")
        self._require(self.k, labels, clients)
        # Client i has class i, counting round, and others at distinct random steps from it.
        steps = np.array([[0, *1 + random.choice(len(members) - 1, self.k - 1, False)] for _ in range(clients)])
        held = (np.arange(clients)[:, None] + steps) % len(members)
        for label, own in enumerate(members):
            holders = random.permutation(np.flatnonzero((held == label).any(1)))
            if len(holders) > len(own):
                raise VmflError(
                    f"partition labels: a class of {len(own):,} samples cannot feed its {len(holders):,} clients; "
                    "lower k or clients"
                )
            if len(holders):
                owners[own] = np.repeat(holders, _equal_parts(len(own), len(holders)))
        return ClientIndex.of(owners, clients, random)


class Similarity(Partition):
    """A share of the data is dealt at random, and the rest in order of label (Karimireddy et al., 2020)."""

    name = "similarity"
    share: float = Field(0.1, ge=0, le=1)
    parts: int | None = Field(None, ge=1)  # None: one for each client. With fewer, further clients repeat them in turn

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        parts = self.parts or clients
        if parts > clients:
            raise VmflError(f"partition similarity: parts is {parts:,}, but there are only {clients:,} clients")
        self._require(1, labels, parts)
        dealt, rest = np.split(random.permutation(len(labels)), [round(self.share * len(labels))])
        dealt_sizes = _equal_parts(len(dealt), parts)
        rest_sizes = _equal_parts(len(labels), parts) - dealt_sizes
        owners = np.empty(len(labels), np.int64)
        owners[dealt] = ragged.owners(dealt_sizes)
        owners[rest[np.argsort(labels[rest], kind="stable")]] = ragged.owners(rest_sizes)
        index, part = ClientIndex.of(owners, parts, random), np.arange(clients) % parts
        return ClientIndex(index.samples[ragged.ranges(index.first[part], index.sizes[part])], index.sizes[part])


class Natural(Partition):
    """The data's own clients: its users or files, `client_train` in an .npz, or a client column."""

    name = "natural"

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        if owners is None:
            raise VmflError("partition natural needs each sample's owner: client_train in an .npz, or a client column")
        return ClientIndex.of(owners, clients, random)


class Replacement(Partition):
    """Clients draw their samples with replacement, so they overlap: for more clients than the data can feed."""

    name = "replacement"
    size: int = Field(50, ge=1)  # the mean
    sigma: float = Field(0, ge=0, le=3)  # of log-normal sizes
    alpha: float | None = Field(None, gt=0)  # of each client's label shares; None is IID

    def divide(self, labels: np.ndarray, owners: np.ndarray | None, clients: int, random: Random) -> ClientIndex:
        sizes = np.maximum(self.size * random.lognormal(-(self.sigma**2) / 2, self.sigma, clients), 1).round()
        index = ClientIndex(np.empty(int(sizes.sum()), np.int32), sizes.astype(np.int64))
        members = _classes(labels, random) if self.alpha else [np.arange(len(labels))]
        pool, class_sizes = np.concatenate(members), np.array([len(own) for own in members])
        for begin in range(0, clients, _BLOCK):
            block = index.sizes[begin : begin + _BLOCK]
            counts = random.multinomial(block, _dirichlet(self.alpha or 1, (len(block), len(members)), random))
            label = np.repeat(np.tile(np.arange(len(members)), len(block)), counts.ravel())
            within_class = (random.random(len(label)) * class_sizes[label]).astype(np.int64)
            drawn = ragged.starts(class_sizes)[label] + within_class
            index.samples[index.first[begin] :][: len(drawn)] = pool[drawn]
        return index


PARTITIONS = named(Iid, Dirichlet, Lda, Shards, PowerLaw, Quantity, Labels, Similarity, Natural, Replacement)


def _classes(labels: np.ndarray, random: Random) -> list[np.ndarray]:
    """The samples of each class that has any, shuffled."""
    index = ClientIndex.of(labels, 0, random)
    return [own for own in np.split(index.samples, index.first[1:]) if len(own)]


def _equal_parts(total: int, parts: int) -> np.ndarray:
    return total // parts + (np.arange(parts) < total % parts)


def _apportion(total: int, weights: np.ndarray, random: Random) -> np.ndarray:
    """Whole numbers in proportion to `weights`. The random offset keeps rounding from favouring any position."""
    cumulative = np.cumsum(weights)
    return np.diff(np.minimum(cumulative / cumulative[-1] * total + random.random(), total).astype(np.int64), prepend=0)


def _log_gamma(alpha: float, shape: int | tuple[int, int], random: Random) -> np.ndarray:
    """The logarithms of Gamma(alpha) draws, which for a small alpha would themselves underflow."""
    return np.log(random.gamma(alpha + 1, size=shape)) - random.exponential(size=shape) / alpha


def _dirichlet(alpha: float, shape: tuple[int, int], random: Random) -> np.ndarray:
    logs = _log_gamma(alpha, shape, random)
    shares = np.exp(logs - logs.max(1, keepdims=True))
    return shares / shares.sum(1, keepdims=True)
