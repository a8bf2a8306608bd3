import networkx as nx
import numpy as np
import pytest

from autopar.engine.planner.solver.elimination import minimize, total_cost


def with_costs(graph, seed, most_options=4):
    numbers = np.random.default_rng(seed)
    sizes = numbers.integers(1, most_options + 1, len(graph))
    nx.set_node_attributes(graph, {node: numbers.random(sizes[node]) for node in graph}, "cost")
    nx.set_edge_attributes(graph, {edge: numbers.random(sizes[sorted(edge)]) for edge in graph.edges}, "cost")
    return graph


def brute_force(graph):
    grid = np.ix_(*(range(len(graph.nodes[node]["cost"])) for node in range(len(graph))))
    total = sum(cost[grid[node]] for node, cost in graph.nodes(data="cost"))
    return sum(
        (cost[grid[min(a, b)], grid[max(a, b)]] for a, b, cost in graph.edges(data="cost")), total
    ).min()


@pytest.mark.parametrize("seed", range(30))
def test_equals_brute_force(seed):
    graph = with_costs(nx.gnp_random_graph(9, 0.2 + seed / 40, seed), seed)
    choices, is_exact = minimize(graph)
    assert is_exact
    assert total_cost(graph, choices) == pytest.approx(brute_force(graph), rel=1e-12)


def test_past_the_table_limit_the_answer_is_near_and_says_so():
    gaps = []
    for seed in range(10):
        graph = with_costs(nx.complete_graph(10), seed)
        choices, is_exact = minimize(graph, limit=32)
        assert not is_exact
        gaps.append(total_cost(graph, choices) / brute_force(graph))
    assert np.mean(gaps) < 1.1


def test_a_graph_far_too_wide_still_gets_an_answer():
    graph = with_costs(nx.complete_graph(70), 0, most_options=3)
    choices, is_exact = minimize(graph, limit=1000)
    assert not is_exact
    assert total_cost(graph, choices) < total_cost(graph, dict.fromkeys(graph, 0))


def test_a_long_chain_needs_no_recursion():
    graph = nx.path_graph(3000)
    nx.set_node_attributes(graph, np.zeros(2), "cost")
    nx.set_edge_attributes(graph, np.eye(2), "cost")
    assert total_cost(graph, minimize(graph).choices) == 0
