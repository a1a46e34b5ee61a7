/* A library that is loaded late. */
void relay(void (*callee)(void))
{
	callee();
}
