// Doing something again and again, with a pause between.

const LATE_MS = 2500;

export class Poller {
  #work;
  #pauseMs;
  #beganAt = null;
  #isWanted = false;
  #isStopped = false;
  #endPause = () => {};

  constructor(work, pauseMs) {
    this.#work = work;
    this.#pauseMs = pauseMs;
  }

  // Whether the work has been going on for longer than it ever should.
  get isLate() {
    return this.#beganAt !== null && performance.now() - this.#beganAt > LATE_MS;
  }

  // Do the work now, or as soon as the round that is under way has ended.
  wake() {
    this.#isWanted = true;
    this.#endPause();
  }

  // Begin no further round.
  stop() {
    this.#isStopped = true;
  }

  async run() {
    while (!this.#isStopped) {
      this.#isWanted = false;
      this.#beganAt = performance.now();
      try {
        await this.#work();
      } catch (error) {
        reportError(error);
      }
      this.#beganAt = null;
      if (!this.#isWanted) await new Promise((resolve) => setTimeout((this.#endPause = resolve), this.#pauseMs()));
    }
  }
}
