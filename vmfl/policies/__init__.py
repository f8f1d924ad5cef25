"""Selection policies. `protocol.py` says what one is; each other file is a method."""

from vmfl.policies.entropy_latency import EntropyLatency
from vmfl.policies.fairhetero import FairHetero
from vmfl.policies.fairhetero_simple import FairHeteroSimple
from vmfl.policies.fedbalancer import FedBalancer
from vmfl.policies.fedbalancer_simple import FedBalancerSimple
from vmfl.policies.fedfairmmfl import FedFairMMFL
from vmfl.policies.lvr import Lvr
from vmfl.policies.multifedavg import MultiFedAvg
from vmfl.policies.oort import Oort
from vmfl.policies.oort_simple import OortSimple
from vmfl.policies.poisson import Poisson
from vmfl.policies.proportional import Proportional
from vmfl.policies.round_robin import RoundRobin
from vmfl.policies.ucb import ParetoUcb, RanklistUcb
from vmfl.utils.choices import named

POLICIES = named(
    MultiFedAvg,
    Proportional,
    FedFairMMFL,
    Oort,
    OortSimple,
    FedBalancer,
    FedBalancerSimple,
    FairHetero,
    FairHeteroSimple,
    RanklistUcb,
    ParetoUcb,
    RoundRobin,
    EntropyLatency,
    Lvr,
    Poisson,
)
