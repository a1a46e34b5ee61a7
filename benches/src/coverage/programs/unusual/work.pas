{ Two seconds of strings, sorting and exceptions. }
program Work;
{$mode objfpc}{$H+}
uses Classes, SysUtils;

function Fibonacci(N: Integer): Int64;
begin
  if N < 2 then Result := N else Result := Fibonacci(N - 1) + Fibonacci(N - 2);
end;

var
  Start: QWord;
  Words: TStringList;
  I: Integer;
begin
  Start := GetTickCount64;
  while GetTickCount64 - Start < 2000 do
  begin
    Words := TStringList.Create;
    for I := 1 to 10000 do Words.Add(Format('%d %.2f', [I * 31 mod 9973, Sin(I)]));
    Words.Sort;
    for I := 0 to 999 do
      try StrToInt(Words[I]) except on EConvertError do Fibonacci(15) end;
    Words.Free;
  end;
end.
