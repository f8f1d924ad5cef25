# The FedProx and FedAvgM report's Table 2, for FedAvgM: 10, 100 and 1,000 clients.
extends: fedavgm-mnist
sweep:
  variants:
    10-clients: {clients: 10, participation: 0.2}
    100-clients: {clients: 100, participation: 0.1}
    1000-clients: {clients: 1000, participation: 0.1}
  seeds: 3
