name: grain
_target_: privarena.attacks.inversion.Grain
clients: 20
batch: 1 # graphs that each client holds
rounds: 1 # updates that the server sees from each, and averages
weights: initial # or trained
time_limit: 10 # seconds for each client
delta: ${delta}
prior: true # prefer usual ring sizes, where the graphs are molecules
