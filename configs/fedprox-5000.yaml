# The FedProx and FedAvgM report's Figure 3 and Table 3: 5,000 clients, 250 or 500 a round.
extends: fedprox-mnist
clients: 5000
local: {lr: 0.2}
eval: {every: 1}
sweep:
  grid:
    per_round: [250, 500]
  seeds: 5
