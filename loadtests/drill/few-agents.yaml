version: 1
about: The agents drill with 40 sessions at a third of the speed, which any router has the CPU for.
seconds: 100
fleet: {h100: {servers: 2, speed: 0.33}, a100: {servers: 3, speed: 0.67}}
traffic: {prompt_tokens: 200, reasoning_tokens: 120, answer_tokens: 60, calls: 2, turns: 4}
timeline:
  - {at: 0, burst: 8}
  - {at: 6, burst: 8}
  - {at: 12, burst: 8}
  - {at: 18, burst: 8}
  - {at: 24, burst: 8}
  - {at: 39, rung: top, fault: vanish}
  - {at: 75, rung: top, fault: return}
expect:
  - {measure: failed, at_most: 0}
  - {measure: corrupt, at_most: 0}
  - {measure: repeated_calls, at_most: 0}
