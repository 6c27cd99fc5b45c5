import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mechplan.core.edges import EdgeGraph

GRAPH = EdgeGraph(layers=3, heads=4, groups=2)
circuits = st.lists(st.integers(0, len(GRAPH) - 1), unique=True, min_size=30, max_size=120).map(np.array)


def named(*edges):
    return np.array([[GRAPH.names(edge) for edge in range(len(GRAPH))].index(edge) for edge in edges])


def test_gpt2_has_the_published_number_of_edges():
    assert len(EdgeGraph(12, 12, 12)) == 32491
    assert len(EdgeGraph(12, 12, 12, parallel=True)) == 32491 - 144


def test_pruning_keeps_paths_through_a_group_and_drops_loose_ends():
    path = [("0.3", "logits"), ("input", "0.1 k")]
    loose = [("input", "0.0 k"), ("1.0", "logits"), ("0.3", "mlp 2")]
    assert GRAPH.pruned(named(*path, *loose)).tolist() == named(*path).tolist()


@given(circuits)
def test_a_shuffled_circuit_is_as_large_and_as_connected(circuit):
    shuffled = GRAPH.shuffled(circuit, np.random.default_rng(0))
    assert len(shuffled) == len(circuit) and len(GRAPH.pruned(shuffled)) == len(GRAPH.pruned(circuit))
    assert set(shuffled) != set(circuit)


@given(circuits, st.booleans())
def test_pruning_keeps_just_the_edges_that_a_walk_by_name_finds_on_a_path(circuit, parallel):
    graph = EdgeGraph(layers=3, heads=4, groups=2, parallel=parallel)
    circuit = circuit[circuit < len(graph)]

    def outputs(receiver):
        if receiver[-1] not in "kv":
            return [receiver.removesuffix(" q")]
        layer, group = receiver[:-2].split(".")
        return [f"{layer}.{2 * int(group) + one}" for one in (0, 1)]

    links = [(edge, graph.names(edge)[0], node) for edge in circuit for node in outputs(graph.names(edge)[1])]
    reached, heard = {"input"}, {"logits"}
    for _ in graph.stages:
        reached |= {end for _, start, end in links if start in reached}
        heard |= {start for _, start, end in links if end in heard}
    on_a_path = {edge for edge, start, end in links if start in reached and end in heard}
    assert graph.pruned(circuit).tolist() == [edge for edge in circuit if edge in on_a_path]
