/** One unfinished event's place in its key's line. */
export interface Place<Turn> {
  /** The event's key in the store. */
  readonly event: string;
  /** Counts up within the line. */
  readonly index: number;
  /** Its deliveries that are in the window: none while it is in another queue, and more for duplicates. */
  readonly turns: Turn[];
  next: Place<Turn> | undefined;
  /** Its score in the store, once it is there. */
  score: number | undefined;
  /** When it is due back in the queue, if that is known. In Unix ms. */
  dueAt: number | undefined;
}

/** The unfinished events of one key, in the queue's order. The stored ones come first. */
export class Line<Turn> {
  readonly key: string;
  first: Place<Turn> | undefined;
  /** The delivery of `first` that has been let through. */
  current: Turn | undefined;
  /** `first` is parked, or counts as parked. */
  isParked = false;
  /** While it is held: when an event last had its turn, in Unix ms, and how long each takes. */
  movedAt = 0;
  paceMs = 0;
  /** When `first` first left unfinished, and how long those behind it should stay away at least. */
  failingSince: number | undefined;
  backoffMs = 0;
  #last: Place<Turn> | undefined;
  #lastStored: Place<Turn> | undefined;
  /** The first place that has no delivery in the window. */
  #gap: Place<Turn> | undefined;
  /** Made only for a line of several, as most have one. */
  #byEvent: Map<string, Place<Turn>> | undefined;

  constructor(key: string) {
    this.key = key;
  }

  get isHeld(): boolean {
    return this.#lastStored !== undefined;
  }

  find(event: string): Place<Turn> | undefined {
    return this.first?.event === event ? this.first : this.#byEvent?.get(event);
  }

  /** How many events are ahead of it. */
  rankOf(place: Place<Turn>): number {
    return place.index - this.first!.index;
  }

  /** Whether every event ahead of it is in the window. */
  isUnbrokenTo(place: Place<Turn>): boolean {
    return !this.#gap || place.index < this.#gap.index;
  }

  /** Adds a place, with no delivery yet. */
  append(event: string): Place<Turn> {
    const index = this.#last ? this.#last.index + 1 : 0;
    const place = { event, index, turns: [], next: undefined, score: undefined, dueAt: undefined };
    if (this.#last) (this.#byEvent ??= new Map()).set(event, (this.#last.next = place));
    else this.first = place;
    this.#gap ??= place;
    return (this.#last = place);
  }

  arrive(place: Place<Turn>, turn: Turn): void {
    place.turns.push(turn);
    while (this.#gap && this.#gap.turns.length > 0) this.#gap = this.#gap.next;
  }

  leave(place: Place<Turn>, turn: Turn): void {
    place.turns.splice(place.turns.indexOf(turn), 1);
    if (turn === this.current) this.current = undefined;
    if (place.turns.length === 0 && this.isUnbrokenTo(place)) this.#gap = place;
  }

  /** Removes the first place, which has no delivery left. */
  shift(): void {
    const place = this.first!;
    this.#byEvent?.delete(place.event);
    if (place === this.#lastStored) this.#lastStored = undefined;
    if (place === this.#last) this.#last = undefined;
    this.#gap = this.first = place.next;
    this.isParked = false;
    this.failingSince = undefined;
    this.backoffMs = 0;
    while (this.#gap && this.#gap.turns.length > 0) this.#gap = this.#gap.next;
  }

  /** Marks every place up to `last` as stored, and gives those that were not. */
  storeThrough(last: Place<Turn>): Place<Turn>[] {
    const places: Place<Turn>[] = [];
    while (!this.#lastStored || this.#lastStored.index < last.index) {
      places.push((this.#lastStored = this.#lastStored ? this.#lastStored.next! : this.first!));
    }
    return places;
  }
}
