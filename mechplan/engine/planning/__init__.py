"""From runs to passes, without running the model: binding, the plan and the budget."""
