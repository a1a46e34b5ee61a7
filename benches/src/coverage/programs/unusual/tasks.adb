--  Two seconds of rendezvous between tasks, containers and exceptions.
with Ada.Calendar; use Ada.Calendar;
with Ada.Containers.Indefinite_Ordered_Sets;

procedure Tasks is
   package Sets is new Ada.Containers.Indefinite_Ordered_Sets (String);
   Stop : constant Time := Clock + 2.0;

   task Server is
      entry Fill;
   end Server;

   task body Server is
      Words : Sets.Set;
   begin
      loop
         select
            accept Fill do
               Words.Clear;
               for I in 1 .. 3000 loop
                  begin
                     Words.Insert (Integer'Image (I * 31 mod 2903));
                  exception
                     when Constraint_Error => null;
                  end;
               end loop;
            end Fill;
         or
            terminate;
         end select;
      end loop;
   end Server;
begin
   while Clock < Stop loop
      Server.Fill;
   end loop;
end Tasks;
