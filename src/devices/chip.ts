/** One spelling of a card's name for every API that reaches it. Dawn reports names only in this form. */
export function chipNamed(name: string): string {
  return (name.toLowerCase().match(/[a-z0-9]+/g) ?? []).join('-');
}
