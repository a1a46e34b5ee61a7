// Runs its arguments, as gosu and its like do. Go has no use for the C library's execve.
package main

import (
	"os"
	"syscall"
)

func main() {
	panic(syscall.Exec(os.Args[1], os.Args[1:], os.Environ()))
}
