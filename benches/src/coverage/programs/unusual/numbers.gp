\\ Two seconds of large integers, in GMP's assembly.
while(getabstime() < 2000, a = 3^200000; b = 7^90000 + 1; gcd(a, b); a \ b; sqrtint(a); Str(b); nextprime(2^700); factor(2^101 - 1));
quit
