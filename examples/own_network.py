"""Your own PyTorch network: wrapped as it is, and then adapted."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import dubito

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.target))
X = torch.tensor(digits.data / 16, dtype=torch.float32)[order]
y = torch.tensor(digits.target)[order]
seen, fresh, test = slice(0, 700), slice(700, 1400), slice(1400, None)

# The network that you already have.
network = nn.Sequential(
    nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
)
optimiser = torch.optim.Adam(network.parameters(), 0.01)
for _ in range(200):
    optimiser.zero_grad()
    nn.functional.cross_entropy(network(X[seen]), y[seen]).backward()
    optimiser.step()
with torch.no_grad():
    print(f"alone: NLL {nn.functional.cross_entropy(network(X[test]), y[test]):.3f}")

# Give dubito rows that the network has not seen, or its sets will be too small.
wrapped = dubito.wrap(network, X[fresh], y[fresh], random_state=0)
adapted = dubito.Classifier(network=network, effort="quick", random_state=0)
adapted.fit(X[fresh], y[fresh], calibration="split")  # says that it has seen none of them

scrambled = X[test][:, torch.randperm(64)]
for name, model in {"wrapped": wrapped, "adapted": adapted}.items():
    nll = -model.log_likelihood(X[test], y[test]).mean()
    caught = (model.assess(scrambled)["decision"] == "unfamiliar").mean()
    print(f"{name}: NLL {nll:.3f}, and {caught:.0%} of scrambled digits are unfamiliar")

module = adapted.to_torch()  # a plain module again, which gives calibrated log-probabilities
print(module(X[test][:1]).exp().detach().round(decimals=2))
