# The FedProx and FedAvgM report's Table 2, for FedProx: 10, 100 and 1,000 clients.
extends: fedprox-mnist
sweep:
  variants:
    10-clients: {clients: 10, per_round: 2}
    100-clients: {clients: 100, per_round: 10}
    1000-clients: {clients: 1000, per_round: 100}
  seeds: 5
