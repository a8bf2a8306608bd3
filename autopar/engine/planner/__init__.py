"""The planner: chooses a sharding for every value, what to rematerialize, and the pipeline stages.

For one stage's graph, with its forward pass, backward pass and update, it solves

    minimize    T(m, x, R) = sum_v c_v(x_v) + sum_(u,v) r_uv(x_u, x_v) + sum_(n in R) t_n(x)
    subject to  M(m, x, R) <= limit

    m      the device mesh, with or without roles for its axes      sharding.mesh_candidates, search.presets
    v, uv  the decision variables, and the edges between them       search.cost_graph
    x_v    a node's SPMD strategy, or the sharding of a value       sharding.strategies, sharding.constraints
    R      the forward nodes that the backward pass runs again      memory.remat_policy, memory.remat_modes
    c_v    compute time; infinite where a layout forbids x_v        cost.cost_model, search.mesh_layout
    r_uv   the time of the reshard from u's sharding to v's         cost.collectives
    t_n    the time of rematerializing node n                       memory.remat_policy
    M      the peak memory of the fullest device, by liveness       cost.peak_memory

M is a maximum over time, and no sum of pairwise terms. So `memory.lagrangian` relaxes the constraint: it minimizes
T + price * H, where H sums the bytes that stay live across the passes, and searches for the multiplier `price`. For
one mesh and price that is min-sum inference in a pairwise graphical model. `search.cost_tables` gives its numbers,
and `solver` a solution and a lower bound. Roles leave few meshes with one plan each, which `memory.layout_search`
tries in turn. `memory.fit` checks the result against M, or the lowered program.

`pipeline` is the outer loop. It tries stage counts, schedules and boundaries, solves this problem for each distinct
stage, and keeps the candidate whose simulated step is shortest. The split into these two levels, and the objective's
node and reshard terms, are those of Alpa (Zheng et al., OSDI 2022), which solves an integer program instead.
"""
