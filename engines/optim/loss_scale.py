"""Loss scaling for fp16. The training loop owns it, not the backend, so that it is the same on every layout."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LossScale:
    """The factor that the loss is multiplied by, with the counters that decide its next change."""

    value: float = 1.0
    good_steps: int = 0
    overflows: int = 0


@dataclass(frozen=True)
class LossScaling:
    """Halve after `hysteresis` overflows, double after `window` good steps. The defaults are DeepSpeed's."""

    initial: float = 2.0**16
    minimum: float = 1.0
    window: int = 1000
    hysteresis: int = 2
    is_dynamic: bool = True

    def can_fall(self, scale: LossScale) -> bool:
        """Return whether the scale can still be lowered. If so, an overflow does not mean that the run is broken."""
        return self.is_dynamic and scale.value > self.minimum

    def after(self, scale: LossScale, *, overflowed: bool) -> LossScale:
        if not self.is_dynamic:
            return scale
        if overflowed:
            falls = scale.overflows + 1 >= self.hysteresis
            return LossScale(max(scale.value / 2, self.minimum) if falls else scale.value, 0, scale.overflows + 1)
        if scale.good_steps + 1 >= self.window:
            return LossScale(scale.value * 2)
        return LossScale(scale.value, scale.good_steps + 1, scale.overflows)


NO_SCALING = LossScaling(initial=1.0, is_dynamic=False)
