// The scales of reports/levels.hpp, and their colours.
const DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
const LIMIT_LEVEL = 16;
const NOT_A_PROBABILITY = 63;
const levelOf = (ratio) => Math.max(1, Math.min(63, LIMIT_LEVEL + Math.ceil(4 * Math.log10(ratio))));
const ratioOf = (level) => 10 ** ((level - LIMIT_LEVEL) / 4);
const levelInWords = (level) => (level === 0 ? "not judged" : `${level === 63 ? "over" : "up to"} ${figure(ratioOf(level), 2)} times the limit`);

function palette() {
  const style = getComputedStyle(document.documentElement);
  const channels = (name) => style.getPropertyValue(`--${name}`).match(/\w\w/g).map((hex) => parseInt(hex, 16));
  const ramp = (from, to) => {
    const [low, high] = [channels(from), channels(to)];
    return (share) => `rgb(${low.map((start, i) => Math.round(start + (high[i] - start) * Math.min(1, share)))})`;
  };
  const agrees = ramp("agrees-low", "agrees-high");
  const diverges = ramp("diverges-low", "diverges-high");
  const probability = ramp("paper", "blue");
  return {
    ratio(level) {
      if (level === 0) return "transparent";
      return level <= LIMIT_LEVEL ? agrees((level / LIMIT_LEVEL) ** 4) : diverges((level - LIMIT_LEVEL) / 24);
    },
    probability: (level) => (level === NOT_A_PROBABILITY ? diverges(1) : probability(level / 62)),
  };
}

const swatch = (ratio, colours) => styled(make("span", { class: "swatch" }), { background: colours.ratio(levelOf(ratio)) });
