"""Client algorithms. `protocol.py` says what one is; each method has a file."""

from vmfl.algorithms.client_momentum import ClientMomentum
from vmfl.algorithms.ditto import Ditto
from vmfl.algorithms.fedavg import FedAvg
from vmfl.algorithms.fedbn import FedBn
from vmfl.algorithms.feddyn import FedDyn
from vmfl.algorithms.fednova import FedNova
from vmfl.algorithms.fedper import FedPer
from vmfl.algorithms.fedprox import FedProx
from vmfl.algorithms.fedrep import FedRep
from vmfl.algorithms.fedsam import FedSam
from vmfl.algorithms.finetune import FineTune
from vmfl.algorithms.local_only import LocalOnly
from vmfl.algorithms.moon import Moon
from vmfl.algorithms.qfedavg import QFedAvg
from vmfl.algorithms.scaffold import Scaffold
from vmfl.utils.choices import named

ALGORITHMS = named(
    FedAvg,
    FedProx,
    Scaffold,
    FedDyn,
    FedNova,
    FedSam,
    Moon,
    QFedAvg,
    LocalOnly,
    FineTune,
    FedPer,
    FedRep,
    FedBn,
    Ditto,
    ClientMomentum,
)
