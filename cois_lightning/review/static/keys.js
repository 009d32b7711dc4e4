/** @file Map keys to classes. A digit never selects a class with another number in its name. */

const LETTERS = "abcdefghijklmnopqrtvwxyz"; // S skips, and U undoes
const DIGITS = "1234567890";
const NUMBER_PATTERN = /(?<![\p{L}\d.])[-−+]?\d+(\.\d+)?/gu;
const REJECTED_PREFIX = "?"; // no key starts with it
const NEXT_DIGIT_TIMEOUT_MS = 800;

/** Return the only number in a name such as "-2" or "3 stars", as it is typed, or null. */
function findNumber(name) {
  const numbers = name.match(NUMBER_PATTERN) ?? [];
  if (numbers.length !== 1) return null;
  const value = Number(numbers[0].replace("−", "-"));
  return String(value);
}

/**
 * Assign a keyboard shortcut to each class.
 * @param {string[]} classes
 * @returns {(string | undefined)[]} The text to type for each class, if a key is left for it.
 */
export function assignKeys(classes) {
  if (!classes.some((name) => name.match(NUMBER_PATTERN))) {
    const availableKeys = DIGITS + LETTERS;
    return classes.map((_, index) => availableKeys[index]);
  }
  const numbers = classes.map(findNumber);
  const unusedLetters = [...LETTERS];
  return numbers.map((number) => {
    const isUnique = numbers.indexOf(number) === numbers.lastIndexOf(number);
    return number !== null && isUnique ? number : unusedLetters.shift();
  });
}

/** Buffers the characters of a shortcut such as 10 or -1, and reports the class that it selects. */
export class KeyBuffer {
  #keys;
  #onChange;
  #onSelect;
  #text = "";
  #timer;

  /**
   * @param {(string | undefined)[]} keys - The result of `assignKeys`.
   * @param {object} callbacks
   * @param {(text: string) => void} callbacks.onChange - Receives the buffered text.
   * @param {(classIndex: number) => void} callbacks.onSelect - Receives the selected class.
   */
  constructor(keys, { onChange, onSelect }) {
    this.#keys = keys;
    this.#onChange = onChange;
    this.#onSelect = onSelect;
  }

  /** Whether no character is buffered. */
  get isEmpty() {
    return this.#text === "";
  }

  /** Return the character that a keydown event stands for, or the key's name in lower case. */
  readCharacter(event) {
    const character = event.key === "," ? "." : event.key.toLowerCase();
    const isDigit = /^\d$/.test(character);
    const isSignOrPoint = /^[-.]$/.test(character);
    const occursInKey = this.#keys.some((key) => key?.includes(character));
    if (isDigit || (isSignOrPoint && occursInKey)) return character;
    // Reading the physical key lets a French keyboard type a digit without Shift.
    const digitMatch = event.code.match(/^Digit(\d)$/);
    return digitMatch ? digitMatch[1] : character;
  }

  /** Add a character, and select its class: after a timeout, if a longer key could match. */
  append(character) {
    const continuesNumber = /^[-.\d]$/.test(character);
    const text = continuesNumber ? this.#text + character : character;
    this.clear();
    const classIndex = this.#keys.indexOf(text);
    const isPrefix = this.#isProperPrefix(text);
    if (classIndex >= 0 && !isPrefix) {
      this.#onSelect(classIndex);
      return;
    }
    if (!/^[-.\d]+$/.test(text)) return;
    this.#text = text;
    this.#onChange(text);
    // A lone minus sign has no timeout, or a slowly typed -1 would select 1.
    if (classIndex < 0 && isPrefix) return;
    this.#timer = setTimeout(() => {
      this.clear();
      if (classIndex >= 0) this.#onSelect(classIndex);
    }, NEXT_DIGIT_TIMEOUT_MS);
  }

  /** Discard a character that was typed too early, and the rest of its number: the 1 of a -1. */
  reject(character) {
    if (!this.#isProperPrefix(character)) return;
    this.clear();
    this.#text = REJECTED_PREFIX;
    this.#timer = setTimeout(() => this.clear(), NEXT_DIGIT_TIMEOUT_MS);
  }

  /** Empty the buffer, and cancel a pending selection. */
  clear() {
    clearTimeout(this.#timer);
    this.#text = "";
    this.#onChange("");
  }

  /** Return whether a longer key starts with `text`. */
  #isProperPrefix(text) {
    return this.#keys.some((key) => key !== text && key?.startsWith(text));
  }
}
