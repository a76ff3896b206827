"""A clock that only steps advance, so that what is drafted does not depend on the machine."""


class StepClock:
    """A plain step takes one second, and each further token in it `token_cost`."""

    def __init__(self, model, token_cost=0.05):
        self.now, self.steps = 0.0, []
        model._scheduler.costs.clock = lambda: self.now
        self.charge(model._scheduler.engine, 1, token_cost, self.steps)

    def charge(self, engine, step_cost, token_cost, log):
        """`log` gets the number of tokens in each of this engine's steps."""
        step = engine.step

        def timed_step(feeds):
            log.append(sum(len(feed.ids) for feed in feeds))
            self.now += step_cost + token_cost * (log[-1] - 1)
            return step(feeds)

        engine.step = timed_step
