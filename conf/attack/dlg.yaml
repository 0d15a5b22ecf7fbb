name: dlg
_target_: privarena.attacks.inversion.Dlg
clients: 20
batch: 1 # graphs that each client holds
rounds: 1 # updates that the server sees from each, and averages
weights: initial # or trained
time_limit: 60 # seconds for each client
delta: ${delta}
runs: 1
steps: 300
rate: 0.3
optimizer: adam # or lbfgs
distance: cosine # or squared
