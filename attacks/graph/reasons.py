"""Why a reconstruction may not be the client's graph, in words."""

from attacks.graph.reading.network import Network
from attacks.graph.reading.probing import Dropout
from attacks.graph.reconstruction import Reconstruction
from attacks.graph.replay import Client

_STOPPED = {
    "uncounted": "How often each neighbourhood occurs doesn't show, so the graph is the smallest with them all.",
    "approximate": "The graph fits roughly, and that couldn't be confirmed by running the client's steps on it.",
    "partial": "What leaks makes up no whole graph.",
    "no_fit": "No graph was found that gives this gradient.",
    "noise": "Noise hides the rarer neighbourhoods.",
    "too_narrow": "A layer has fewer units than the client has distinct rows, so its gradient can't test them.",
    "time_limit": "The search reached its limit of time, and may do better with more.",
    "memory_limit": "The search reached its limit of memory, and may do better with more.",
}
_DROPOUT = {
    Dropout.INPUTS: "Dropout before the first convolution removes features from each node, so only their values show.",
    Dropout.INNER: "Dropout inside the first convolution hides its rows, so only the nodes show.",
    Dropout.ATTENTION: "Dropout of attention weights removes neighbours, so few neighbourhoods are seen whole.",
    Dropout.HIDDEN: "Dropout after the first convolution blurs how the neighbourhoods join.",
    Dropout.DEEP: "Dropout after a later convolution blurs how often each neighbourhood occurs.",
}


def explained(found: Reconstruction, network: Network, client: Client) -> str:
    if found.unique:
        return ""
    sentences = [_STOPPED[found.stopped] if found.stopped != "solved" else _rivals(found, network)]
    if found.stopped == "noise" and not found.neighbourhoods:
        sentences = ["No neighbourhood stands out of the noise."]
    if network.depth == 1:
        last = network.names[network.convs[-1].module]
        sentences.append(f"No activation follows {last}, so the gradient holds little beyond one-hop neighbourhoods.")
        if not network.acts_by_unit:
            sentences.append("Something mixes the units between the two convolutions, so only the nodes show.")
    if found.stopped != "solved":
        sentences += [text for place, text in _DROPOUT.items() if place in network.dropout]
        if Dropout.POOLED in network.dropout and client.graphs > 1:
            sentences.append("Dropout after the pooling differs for each graph, so a batch can't be split.")
        if client.steps > 1:
            blurred = "the client's graphs can't be told apart" if client.graphs > 1 else "no fit is exact"
            sentences.append(f"The weights moved between the local steps, so {blurred}.")
        if not network.pooling:
            sentences.append("If the loss is on only some nodes, those far from them add nothing to the gradient.")
    return " ".join(sentences)


def _rivals(found: Reconstruction, network: Network) -> str:
    if found.unique is False:
        return "Other graphs with as many nodes give the same gradient."
    if not found.likely:
        return "It gives the gradient, but whether another graph with as many nodes does too isn't known."
    if not network.pooling:
        return "No other graph with as many nodes was found, but a larger one with unlabelled nodes may fit too."
    if network.pooling == "mean":
        return "No other graph with as many nodes was found, but a mean hides the size: two copies look like one."
    return "No other graph with as many nodes was found, but that can't be ruled out."
